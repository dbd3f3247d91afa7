"""The forms in which callers give ranks, steps, names and times."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import SupportsIndex

from ticktrace._shared.selectors import Ranges
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_store.reader import Query

# A number, several, or text such as "0-3,8". None is all.
Numbers = SupportsIndex | Iterable[SupportsIndex] | str | None
# A name or several, in which `*` is any text. None is all.
Names = str | Iterable[str] | None
# Unix nanoseconds, a datetime, or text: RFC 3339, or an age such as "10m". None is no bound.
Time = int | datetime | str | None
# Takes how much is done, and how much there is to do.
Progress = Callable[[int, int], None]

_NOTHING = [(-2, -2)]  # No rank or step has this number, while no ranges at all would select all.


def no_progress(done: int, total: int) -> None:
    """A `Progress` that shows nothing."""


def to_ranges(argument: str, numbers: Numbers) -> Ranges:
    """Ranks or steps as ranges that include both ends. No ranges at all select everything."""
    if numbers is None or isinstance(numbers, str):
        return notation.ranges(argument, numbers)
    if isinstance(numbers, range) and numbers.step == 1 and numbers and numbers.start >= 0:
        return [(numbers.start, min(numbers.stop - 1, notation.LATEST_NS))]
    try:
        several = numbers if isinstance(numbers, Iterable) else [numbers]
        ordered = sorted(set(map(operator.index, several)))
    except TypeError:
        expected = 'expected a whole number, several, or text such as "0-3,8"'
        raise BadInput(f"{argument} is {numbers!r:.80}, {expected}") from None
    if ordered and not 0 <= ordered[0] <= ordered[-1] <= notation.LATEST_NS:
        raise BadInput(f"{argument} is {numbers!r:.80}, expected numbers from 0 to 2**63 - 1")

    ranges: Ranges = []
    for number in ordered:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = ranges[-1][0], number
        else:
            ranges.append((number, number))
    return ranges or _NOTHING


def to_patterns(names: Names) -> list[str] | None:
    """Names as a list, or None for all."""
    if names is None:
        return None
    return notation.names([names] if isinstance(names, str) else list(names))


def to_ns(argument: str, time: int | datetime | str) -> int:
    """A time as Unix nanoseconds. A datetime without a zone is in local time."""
    if isinstance(time, datetime):
        time = time.astimezone().isoformat()
    if isinstance(time, str):
        return notation.time_ns(argument, time)
    return min(max(operator.index(time), -notation.LATEST_NS), notation.LATEST_NS)


def to_query(steps: Numbers, since: Time = None, until: Time = None) -> Query:
    """The store's query for these steps and this time, still without any streams."""
    query = Query([], to_ranges("steps", steps))
    if since is not None:
        query = replace(query, since_ns=to_ns("since", since))
    if until is not None:
        query = replace(query, until_ns=to_ns("until", until))
    return query
