"""Values, as loosely as real files write them."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

from ticktrace_schemas.errors import BadInput

MAX_NAME_CHARACTERS, MAX_ARGS_CHARACTERS = 16_384, 100_000
_LARGEST_NS = (1 << 62) - 1
_EXACT = Context(prec=MAX_PREC, rounding=ROUND_HALF_EVEN, Emin=MIN_EMIN, Emax=MAX_EMAX)
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0*)?")
# Decimal keeps timestamps out of floats. NaN and Infinity become strings, which JSON can hold.
_decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=str)


class BadValue(Exception):
    """The caller adds the file and the place."""

    entry = 0  # of those that were read together

    def __init__(self, field: str, value: object, expected: str) -> None:
        shown = str(value) if isinstance(value, Decimal) else json.dumps(value, default=float)
        shown = "missing" if value is None else shown[:60]
        super().__init__(f'"{field}" is {shown}, expected {expected}')


@contextmanager
def located(place: object) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise BadInput(f"{place}: {error}") from None
    except RecursionError:
        raise BadInput(f"{place}: a value is too deep") from None


def field(about: Any, name: str) -> Any:
    """In any letter case. None if it is missing, or if `about` is no object."""
    if type(about) is not dict or name in about:
        return about[name] if type(about) is dict else None
    return next((value for key, value in about.items() if key.lower() == name.lower()), None)


def listed(about: Any, name: str) -> list[Any]:
    if type(found := field(about, name)) is not list:
        raise BadValue(name, found, "a list")
    return found


def count(about: Any, name: str, most: int = 1 << 62) -> int:
    number = whole_number(given := field(about, name))
    if number is None or not 0 <= number <= most:
        raise BadValue(name, given, "a whole number from 0" + f" to {most}" * (most < 1 << 62))
    return number


def from_json(text: Any) -> Any:
    """Of a buffer that is known to be JSON."""
    try:
        return _decoder.decode(str(text, "utf-8"))
    except (ValueError, ArithmeticError):  # A number is too large for Python.
        return str(text, "utf-8")


def to_ns(field: str, value: Any, digits: int = 3) -> int:
    """A number times 10^digits, rounded half to even. It never passes through a float."""
    if type(value) is int:
        ns: int = value * 10**digits
    else:
        try:
            number = Decimal(value) if type(value) in (str, Decimal) else Decimal("NaN")
        except ArithmeticError:
            number = Decimal("NaN")
        if not number.is_finite():
            raise BadValue(field, value, "a number")
        in_range = number.adjusted() < 20 or not number
        ns = int(_EXACT.to_integral_value(_EXACT.scaleb(number, digits))) if in_range else 1 << 63
    if abs(ns) > _LARGEST_NS:
        unit = "microseconds" if digits else "nanoseconds"
        raise BadValue(field, value, f"a time in {unit} within 146 years of zero")
    return ns


def whole_number(value: Any) -> int | None:
    if type(value) is int:
        return value if abs(value) < 1 << 63 else None
    if type(value) is Decimal and value.adjusted() < 18 and value == value.to_integral_value():
        return int(value)
    match = _WHOLE_NUMBER.fullmatch(value) if type(value) is str else None
    return int(match[1]) if match else None


def to_id(value: Any) -> tuple[int, str]:
    """A pid or tid as a number, and as a name if it is not one."""
    number = 0 if value is None else whole_number(value)
    if number is not None:
        return number, ""
    name = to_text(value)
    return (1 << 30) + zlib.crc32(name.encode()) % (1 << 30), name


def to_text(value: Any) -> str:
    text = value if type(value) is str else "" if value is None else str(value)
    text = text[:MAX_NAME_CHARACTERS]
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def to_float(value: Any) -> float | None:
    try:
        return float(Decimal(value)) if isinstance(value, int | str | Decimal) else None
    except (ArithmeticError, ValueError):
        return None


def _plain(number: Decimal) -> float | str:
    return float(number) if math.isfinite(float(number)) else str(number)


_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_plain
).encode


def to_json(args: dict[str, Any]) -> str:
    return encode(args) if args else ""


def encode(value: Any) -> str:
    text = _encode(value)
    return text if text.isascii() else _SURROGATE.sub(lambda m: f"\\\\u{ord(m[0]):04x}", text)
