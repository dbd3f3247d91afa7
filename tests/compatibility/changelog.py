"""The breaks that the changelog owns up to, in its newest "To upgrade" table."""

import re
from pathlib import Path

from tests.compatibility.release import code_spans, table

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def has_upgrade_step(name):
    """Whether a row tells those who use this name what to do."""
    return any(name in code_spans(condition) for condition, _ in _upgrade_steps())


def is_withdrawn(name):
    """Whether a row about this name says that it is removed or renamed.

    To be named is not enough: a row about a change to `--store` does not excuse its loss.
    """
    return any(
        name in code_spans(condition) and re.search(r"\b(removed|renamed)\b", step)
        for condition, step in _upgrade_steps()
    )


def assert_none_lost(lost_names):
    """Fails with the names of the release that are gone without an upgrade step."""
    unexcused = sorted(name for name in lost_names if not is_withdrawn(name))
    assert not unexcused, (
        f"The last release had {', '.join(unexcused)}. Bring each back, or add a row to"
        ' "To upgrade" in CHANGELOG.md that has it in backquotes under "If you", and that'
        ' says "removed" or "renamed" under "Then".'
    )


def _upgrade_steps():
    _, newest_section, *_ = re.split(r"^## ", CHANGELOG.read_text(), flags=re.MULTILINE)
    if "### To upgrade" not in newest_section:
        return []
    return table(newest_section, "If you", "Then")
