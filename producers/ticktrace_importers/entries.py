"""The entries of a Chrome trace. Times and arguments stay JSON text, and are read by the column."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from ticktrace_importers import values
from ticktrace_importers.values import BadValue
from ticktrace_schemas.rows import Array

_NULL = msgspec.Raw(b"null")
_NO_ARGS = msgspec.Raw(b"{}")
# Microseconds that are whole nanoseconds and fit in 64 bits, so that NumPy can parse them.
_SIMPLE_TIME = rb"-?[1-3]?[0-9]{1,15}(?:\.[0-9]{1,3})?"
_SIMPLE_TIMES = re.compile(rb'(?:(?:%s|"%s"|null),)*+' % (_SIMPLE_TIME, _SIMPLE_TIME))


class ChromeEntry(msgspec.Struct, gc=False):
    """One element of `traceEvents`, with the format's own field names and unchecked values."""

    ph: Any = None
    name: Any = None
    cat: Any = None
    pid: Any = None
    tid: Any = None
    ts: msgspec.Raw = _NULL
    dur: msgspec.Raw = _NULL
    args: msgspec.Raw = _NO_ARGS
    id: Any = None
    id2: Any = None
    scope: Any = None
    bind_id: Any = None
    flow_in: Any = None
    flow_out: Any = None

    def arguments(self) -> dict[str, Any]:
        """Decodes `args`. A value that is not an object is put under the key "value"."""
        args = values.from_json(self.args)
        if type(args) is dict:
            return args
        return {} if args is None else {"value": args}


FIELDS = frozenset(ChromeEntry.__struct_fields__)
_RAW_FIELDS = frozenset({"ts", "dur", "args"})
_decoder = msgspec.json.Decoder(list[ChromeEntry], float_hook=Decimal)


def decode(text: str) -> list[ChromeEntry] | None:
    """Decodes objects with commas between them. Returns None unless they are strict JSON."""
    try:
        compact = msgspec.json.format(f"[{text}]".encode(), indent=-1)
        return _decoder.decode(compact)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def from_value(value: Any) -> ChromeEntry:
    """Makes an entry of a value from the loose decoder. It is empty unless that is an object."""
    if type(value) is not dict:
        return ChromeEntry()
    fields = {name: value[name] for name in FIELDS if name in value}
    for name in fields.keys() & _RAW_FIELDS:
        decoded = fields[name]
        text = str(decoded) if type(decoded) is Decimal else values.to_json(decoded)
        fields[name] = msgspec.Raw(text.encode())
    return ChromeEntry(**fields)


def times_ns(field: str, texts: Sequence[msgspec.Raw]) -> tuple[Array, Array]:
    """Parses a column of microseconds exactly. Returns the nanoseconds, and which are not null.

    A BadValue that it raises has the position in the column as its `entry_index`.
    """
    joined = b",".join([*texts, b""])
    if not _SIMPLE_TIMES.fullmatch(joined):
        return _times_ns_one_by_one(field, texts)
    # Each number is parsed without its decimal point, and then scaled by the decimals it lacks.
    joined = joined.replace(b'"', b"")
    characters = np.frombuffer(joined, np.uint8)
    commas = np.flatnonzero(characters == ord(","))
    points = np.flatnonzero(characters == ord("."))
    with_point = np.searchsorted(commas, points)
    decimals = commas[with_point] - points - 1
    scale = np.full(len(commas), 1000)
    scale[with_point] = 10 ** (3 - decimals)
    integers = np.fromstring(joined.replace(b".", b"").replace(b"null", b"0"), np.int64, sep=",")
    is_present = characters[commas - 1] != ord("l")  # the last letter of "null"
    return integers * scale, is_present


def _times_ns_one_by_one(field: str, texts: Sequence[msgspec.Raw]) -> tuple[Array, Array]:
    ns = np.zeros(len(texts), np.int64)
    is_present = np.zeros(len(texts), bool)
    for index, text in enumerate(texts):
        value = values.from_json(text)
        if value is None:
            continue
        try:
            ns[index] = values.to_ns(field, value)
        except BadValue as error:
            error.entry_index = index
            raise
        is_present[index] = True
    return ns, is_present
