"""Sets of ranks or steps, as people write them: `0,4-7`."""

from __future__ import annotations

import re

from ticktrace._shared.text import as_name

Ranges = list[tuple[int, int]]  # (first, last), with both ends included

_NUMBER_OR_RANGE = r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?"


def parse(text: str) -> Ranges:
    """Parse text such as `0,4-7`. Raises ValueError, whose message is the part that is wrong."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(_NUMBER_OR_RANGE, part)
        if not match:
            raise ValueError(part)
        first = int(match[1])
        last = int(match[2] or match[1])
        if first > last:
            raise ValueError(part)
        ranges.append((first, last))
    return ranges


def from_value(value: object) -> Ranges:
    """Parse text, a number, a `range`, or a list of texts and numbers. Raises as `parse` does."""
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value[0]}-{value[-1]}"
    items = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    return [bounds for item in items for bounds in parse(as_name(item))]


def format_ranges(ranges: Ranges) -> str:
    """Write ranges as text that `parse` reads, in order and with neighbours joined."""
    joined: Ranges = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            previous_first, previous_last = joined[-1]
            joined[-1] = (previous_first, max(last, previous_last))
        else:
            joined.append((first, last))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in joined)


def selects(ranges: Ranges, number: int) -> bool:
    """Whether `number` is in one of the ranges. No ranges at all select every number."""
    return not ranges or any(first <= number <= last for first, last in ranges)
