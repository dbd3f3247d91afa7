"""Names, ranges and times as people type them."""

import re
import time
from datetime import datetime
from decimal import Decimal

from ticktrace._shared import selectors
from ticktrace._shared.text import as_name, clean
from ticktrace_schemas.errors import BadInput

_UNIT_NS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}
_AGE = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"
_TIME = r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d)"
LATEST_NS = (1 << 63) - 1


def job_name(text: str) -> str:
    """As the library would record it."""
    if not text:
        raise BadInput("--job is empty, expected a name")
    return as_name(text)


def names(texts: list[str] | None) -> list[str]:
    return [clean(text) for text in texts or ()]


def ranges(flag: str, text: str | None) -> selectors.Ranges:
    try:
        return [] if text is None else selectors.parse(text)
    except ValueError as part:
        expected = "expected numbers and rising ranges such as 0-3,8"
        raise BadInput(f"{flag} has {str(part)!r}, {expected}") from None


def age_ns(flag: str, text: str) -> int:
    if not re.fullmatch(f"(?:{_AGE})+", text) or not _sum_ns(text):
        raise BadInput(f"{flag} is {text!r}, expected an age above zero, such as 30d or 12h")
    return _sum_ns(text)


def _sum_ns(age: str) -> int:
    return sum(int(Decimal(number) * _UNIT_NS[unit]) for number, unit in re.findall(_AGE, age))


def time_ns(flag: str, text: str) -> int:
    wrong = BadInput(
        f"{flag} is {text!r}, expected a time such as 2026-01-31T08:00:00Z or an age such as 10m"
    )
    if re.fullmatch(f"(?:{_AGE})+", text):
        ns = time.time_ns() - _sum_ns(text)
    elif match := re.fullmatch(_TIME, text.upper()):
        try:
            seconds = int(datetime.fromisoformat(match[1] + match[3]).timestamp())
        except ValueError:
            raise wrong from None
        ns = seconds * 10**9 + int((match[2] or ".")[1:10].ljust(9, "0"))
    else:
        raise wrong
    return min(max(ns, -LATEST_NS), LATEST_NS)
