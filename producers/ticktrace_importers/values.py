"""Converts JSON values to numbers, times and text, as loosely as real files write them."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

from ticktrace_schemas.errors import BadInput

MAX_NAME_CHARACTERS = 16_384
MAX_ARGS_CHARACTERS = 100_000
_MAX_SHOWN_CHARACTERS = 60
_MAX_COUNT = 1 << 62
_MAX_NS = (1 << 62) - 1
_MAX_TIME_DIGITS = 20
_MAX_INT_DIGITS = 18
_HASHED_ID_START = 1 << 30  # A pid or tid that is a name gets a number from here to twice this.
_EXACT = Context(prec=MAX_PREC, rounding=ROUND_HALF_EVEN, Emin=MIN_EMIN, Emax=MAX_EMAX)
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0*)?")
# Decimal keeps timestamps out of floats. NaN and Infinity become strings, which JSON can hold.
_decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=str)


class BadValue(Exception):
    """A field has a value of the wrong kind. The caller adds the file and the place in it."""

    entry_index = 0  # Which entry has the value, among those that were read together.

    def __init__(self, field: str, value: object, expected: str) -> None:
        if value is None:
            shown = "missing"
        elif isinstance(value, Decimal):
            shown = str(value)
        else:
            shown = json.dumps(value, default=float)
        super().__init__(f'"{field}" is {shown[:_MAX_SHOWN_CHARACTERS]}, expected {expected}')


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Turns a bad or too deeply nested value in the block into a BadInput that names `place`."""
    try:
        yield
    except BadValue as error:
        raise BadInput(f"{place}: {error}") from None
    except RecursionError:
        raise BadInput(f"{place}: a value is too deep") from None


def get_field(fields: Any, name: str) -> Any:
    """Looks a field up in any letter case. None if it is missing, or `fields` is not an object."""
    if type(fields) is not dict:
        return None
    if name in fields:
        return fields[name]
    return next((value for key, value in fields.items() if key.lower() == name.lower()), None)


def get_list(fields: Any, name: str) -> list[Any]:
    """Looks up a field that has to be a list. Raises BadValue otherwise."""
    value = get_field(fields, name)
    if type(value) is not list:
        raise BadValue(name, value, "a list")
    return value


def get_count(fields: Any, name: str) -> int:
    """Looks up a field that has to be a whole number from 0. Raises BadValue otherwise."""
    return to_count(name, get_field(fields, name))


def to_count(field: str, value: Any, maximum: int = _MAX_COUNT) -> int:
    """Converts a value to a whole number from 0 to `maximum`, or raises BadValue for `field`."""
    number = to_int(value)
    if number is not None and 0 <= number <= maximum:
        return number
    expected = "a whole number from 0"
    if maximum < _MAX_COUNT:
        expected += f" to {maximum}"
    raise BadValue(field, value, expected)


def from_json(text: Any) -> Any:
    """Decodes a buffer that is known to be JSON. If Python cannot hold it, returns its text."""
    try:
        return _decoder.decode(str(text, "utf-8"))
    except (ValueError, ArithmeticError):  # A number is too large for Python.
        return str(text, "utf-8")


def to_ns(field: str, value: Any, digits: int = 3) -> int:
    """Converts a time to nanoseconds, rounded half to even, without passing through a float.

    The value is multiplied by 10^digits: 3 is for microseconds, and 0 for nanoseconds. Raises
    BadValue for `field` if it is not a number or is out of range.
    """
    if type(value) is int:
        ns: int = value * 10**digits
    else:
        try:
            number = Decimal(value) if type(value) in (str, Decimal) else Decimal("NaN")
        except ArithmeticError:
            number = Decimal("NaN")
        if not number.is_finite():
            raise BadValue(field, value, "a number")
        if number.adjusted() < _MAX_TIME_DIGITS or not number:
            ns = int(_EXACT.to_integral_value(_EXACT.scaleb(number, digits)))
        else:  # Writing out a huge exponent would take very long.
            ns = _MAX_NS + 1
    if abs(ns) > _MAX_NS:
        unit = "microseconds" if digits else "nanoseconds"
        raise BadValue(field, value, f"a time in {unit} within 146 years of zero")
    return ns


def to_int(value: Any) -> int | None:
    """Converts `7`, `7.0` or `"7"` to an int. None unless it is a whole number of 64 bits."""
    if type(value) is int:
        return value if abs(value) < 1 << 63 else None
    if type(value) is Decimal:
        is_whole = value.adjusted() < _MAX_INT_DIGITS and value == value.to_integral_value()
        return int(value) if is_whole else None
    match = _WHOLE_NUMBER.fullmatch(value) if type(value) is str else None
    return int(match[1]) if match else None


def to_id(value: Any) -> tuple[int, str]:
    """Converts a pid or tid to a number and a name. The name is empty if it is a number already."""
    number = 0 if value is None else to_int(value)
    if number is not None:
        return number, ""
    name = to_text(value)
    return _HASHED_ID_START + zlib.crc32(name.encode()) % _HASHED_ID_START, name


def to_text(value: Any) -> str:
    """Converts any value to a name of bounded length that UTF-8 can encode. None becomes ""."""
    if value is None:
        return ""
    text = value if type(value) is str else str(value)
    text = text[:MAX_NAME_CHARACTERS]
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def to_float(value: Any) -> float | None:
    """Converts a number, or a string that spells one, to a float. None for anything else."""
    try:
        return float(Decimal(value)) if isinstance(value, int | str | Decimal) else None
    except (ArithmeticError, ValueError):
        return None


def _decimal_for_json(number: Decimal) -> float | str:
    return float(number) if math.isfinite(float(number)) else str(number)


_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_decimal_for_json
).encode


def to_json(value: Any) -> str:
    """Encodes a value as compact JSON. A lone surrogate, which UTF-8 lacks, is spelled out."""
    text = _encode(value)
    if text.isascii():
        return text
    return _SURROGATE.sub(lambda match: f"\\\\u{ord(match[0]):04x}", text)


def args_to_json(args: dict[str, Any]) -> str:
    """Encodes an event's arguments as JSON, or as the empty string if it has none."""
    return to_json(args) if args else ""
