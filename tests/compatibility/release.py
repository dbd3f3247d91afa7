"""The last release, as `devtools/install release` builds it from git: its programs and its docs."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path

from devtools.broker import TOOLS

FOLDER = TOOLS / "release"
COMMIT_FILE = FOLDER / "commit"
SOURCE = FOLDER / "source"
PYTHON = FOLDER / "bin" / "python"
OLD_TICKTRACE = [PYTHON, "-m", "ticktrace_cli"]
PROGRAMS = Path(__file__).parent / "programs"


class Release:
    """Runs the release in the folders of a `Deployment`, which itself runs today's code."""

    def __init__(self, deployment):
        self._deployment = deployment

    def command(self, *arguments, **options):
        return self._deployment.run([*OLD_TICKTRACE, *arguments], **options)

    def json(self, *arguments):
        """What a command prints with `--json`."""
        return json.loads(self.command(*arguments, "--json").stdout)

    def script(self, source, name="train.py"):
        """As `Deployment.script`, but in the release's Python."""
        _, path = self._deployment.script(source, name)
        return [PYTHON, path]


def page(name):
    """The text of one page of the release's docs."""
    return (SOURCE / "docs" / f"{name}.md").read_text()


def table(text, *headings):
    """The rows, as lists of cells, of every Markdown table whose first headings are these."""
    rows = []
    for block in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *body = (_cells(line) for line in block.splitlines())
        if tuple(header[: len(headings)]) == headings:
            rows += body
    assert rows, f"there is no table with the headings {headings}"
    return rows


def code_spans(text):
    """Whatever stands between backquotes."""
    return re.findall(r"`([^`]+)`", text)


@cache
def declarations():
    """What the release's own code declares, as `programs/describe_release.py` prints it."""
    printed = subprocess.check_output([PYTHON, PROGRAMS / "describe_release.py"])
    return json.loads(printed)


def _cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
