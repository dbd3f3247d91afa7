"""Names, ranges and times as people write them."""

import re
import time
from datetime import datetime, timedelta
from decimal import Decimal

from ticktrace._shared import selectors
from ticktrace._shared.text import as_name, escape_surrogates
from ticktrace_schemas.errors import BadInput

LATEST_NS = (1 << 63) - 1

_UNIT_NS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}
_AGE_TERM = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"
_AGE = f"(?:{_AGE_TERM})+"
_TIME = (
    r"(?P<seconds>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(\.(?P<fraction>\d+))?(?P<zone>Z|[+-]\d\d:\d\d)"
)


def job_name(text: str) -> str:
    """A job's name as the library would record it."""
    if not text:
        raise BadInput("--job is empty, expected a name")
    return as_name(text)


def names(texts: list[str] | None) -> list[str]:
    """Names of events or threads as the library would record them."""
    return [escape_surrogates(text) for text in texts or ()]


def ranges(flag: str, text: str | None) -> selectors.Ranges:
    """Parses text such as "0-3,8". None gives no ranges, which selects everything."""
    try:
        return [] if text is None else selectors.parse(text)
    except ValueError as wrong_part:
        expected = "expected numbers and rising ranges such as 0-3,8"
        raise BadInput(f"{flag} has {str(wrong_part)!r}, {expected}") from None


def age_ns(flag: str, text: str) -> int:
    """Parses an age such as "30d" or "1h30m"."""
    if not re.fullmatch(_AGE, text) or not _sum_ns(text):
        raise BadInput(f"{flag} is {text!r}, expected an age above zero, such as 30d or 12h")
    return _sum_ns(text)


def time_ns(flag: str, text: str) -> int:
    """Parses an RFC 3339 time, or an age that counts back from now, as Unix nanoseconds."""
    try:
        ns = time.time_ns() - _sum_ns(text) if re.fullmatch(_AGE, text) else _parse_rfc3339(text)
    except ValueError:
        expected = "expected a time such as 2026-01-31T08:00:00Z or an age such as 10m"
        raise BadInput(f"{flag} is {text!r}, {expected}") from None
    return min(max(ns, -LATEST_NS), LATEST_NS)


def rfc3339(ns: int, precision: str = "seconds") -> str:
    """Unix nanoseconds as a time in UTC."""
    moment = datetime(1970, 1, 1) + timedelta(microseconds=ns // 1000)
    return moment.isoformat(timespec=precision) + "Z"


def _sum_ns(age: str) -> int:
    terms = re.findall(_AGE_TERM, age)
    return sum(int(Decimal(number) * _UNIT_NS[unit]) for number, unit in terms)


def _parse_rfc3339(text: str) -> int:
    """`datetime` alone would lose the nanoseconds."""
    match = re.fullmatch(_TIME, text.upper())
    if not match:
        raise ValueError(text)
    seconds = int(datetime.fromisoformat(match["seconds"] + match["zone"]).timestamp())
    fraction = (match["fraction"] or "")[:9].ljust(9, "0")
    return seconds * 10**9 + int(fraction)
