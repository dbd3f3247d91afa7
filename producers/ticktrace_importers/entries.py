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

_NULL, _NO_ARGS = msgspec.Raw(b"null"), msgspec.Raw(b"{}")
_PLAIN = rb"-?[1-3]?[0-9]{1,15}(?:\.[0-9]{1,3})?"  # microseconds that are whole nanoseconds
_PLAIN_TIMES = re.compile(rb'(?:(?:%s|"%s"|null),)*+' % (_PLAIN, _PLAIN))


class Entry(msgspec.Struct, gc=False):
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
        args = values.from_json(self.args)
        return args if type(args) is dict else {} if args is None else {"value": args}


FIELDS = frozenset(Entry.__struct_fields__)
_decoder = msgspec.json.Decoder(list[Entry], float_hook=Decimal)


def decode(text: str) -> list[Entry] | None:
    """Objects with commas between them. None unless that is strict JSON."""
    try:
        return _decoder.decode(msgspec.json.format(f"[{text}]".encode(), indent=-1))
    except (ValueError, ArithmeticError, RecursionError):
        return None


def of(value: Any) -> Entry:
    """From what the tolerant parser has made of one."""
    if type(value) is not dict:
        return Entry()
    fields = {name: value[name] for name in FIELDS if name in value}
    for name in fields.keys() & {"ts", "dur", "args"}:
        given = fields[name]
        text = str(given) if type(given) is Decimal else values.encode(given)
        fields[name] = msgspec.Raw(text.encode())
    return Entry(**fields)


def times_ns(field: str, texts: Sequence[msgspec.Raw]) -> tuple[Array, Array]:
    """The nanoseconds, and which are given at all. A BadValue has its position as `entry`."""
    joined = b",".join([*texts, b""])
    if not _PLAIN_TIMES.fullmatch(joined):
        return _exact_times_ns(field, texts)
    joined = joined.replace(b'"', b"")
    characters = np.frombuffer(joined, np.uint8)
    ends, points = np.flatnonzero(characters == ord(",")), np.flatnonzero(characters == ord("."))
    with_point = np.searchsorted(ends, points)
    scale = np.full(len(ends), 1000)
    scale[with_point] = 10 ** (4 - (ends[with_point] - points))
    digits = np.fromstring(joined.replace(b".", b"").replace(b"null", b"0"), np.int64, sep=",")
    return digits * scale, characters[ends - 1] != ord("l")


def _exact_times_ns(field: str, texts: Sequence[msgspec.Raw]) -> tuple[Array, Array]:
    ns, is_given = np.zeros(len(texts), np.int64), np.zeros(len(texts), bool)
    for at, text in enumerate(texts):
        try:
            if (value := values.from_json(text)) is not None:
                ns[at], is_given[at] = values.to_ns(field, value), True
        except BadValue as error:
            error.entry = at
            raise
    return ns, is_given
