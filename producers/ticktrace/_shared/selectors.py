"""Sets of ranks or steps, as people write them: `0,4-7`."""

from __future__ import annotations

import re

from ticktrace._shared.text import as_name

Ranges = list[tuple[int, int]]  # with both ends


def parse(text: str) -> Ranges:
    """Raises ValueError, whose message is the part that is wrong."""
    found = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(part)
        found.append((int(match[1]), int(match[2] or match[1])))
    return found


def read(value: object) -> Ranges:
    """Text, a number, a `range`, or a list of the first two. Raises as `parse` does."""
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value[0]}-{value[-1]}"
    items = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    return [one for item in items for one in parse(as_name(item))]


def spell(ranges: Ranges) -> str:
    """In order, and with neighbours joined."""
    joined: Ranges = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            first, last = joined[-1][0], max(last, joined.pop()[1])
        joined.append((first, last))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in joined)


def selects(wanted: Ranges, number: int) -> bool:
    """No ranges at all select everything."""
    return not wanted or any(first <= number <= last for first, last in wanted)
