"""Turns whatever training code passes into valid UTF-8 and JSON, in bounded time.

This is not `json.dumps`: that takes longer to import than this library, writes NaN, which is not
JSON, and has no limit on its output.
"""

from __future__ import annotations

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._text import Encoded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MAX_NAME_CHARACTERS = 1024
MAX_ARGS_CHARACTERS = 32768
_MAX_DEPTH = 8
_MAX_COUNT = (1 << 63) - 1
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | {ord('"'): '\\"', ord("\\"): "\\\\"}
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


class _TooLargeError(Exception):
    """A value's JSON is longer than the room that is left for it."""


def escape_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with their `\\udXXX` spelling."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def as_name(value: object) -> str:
    """Return any value as a plain, valid `str` of bounded length, even if its `__str__` fails."""
    try:
        text = str.__str__(value) if isinstance(value, str) else str(value)
    except Exception as error:
        raise_if_from_handler(error)
        text = f"<{type(value).__name__}>"
    return escape_surrogates(text[:MAX_NAME_CHARACTERS])


def as_count(value: Any) -> int | None:
    """Return a whole number from 0 that fits in 64 bits as an `int`, and None for anything else."""
    if type(value) is not int:
        is_numpy = type(value).__module__ == "numpy"
        if not (is_numpy and type(value).__name__.startswith(("int", "uint"))):
            return None
        value = int(value)
    return value if 0 <= value <= _MAX_COUNT else None


def encode_args(args: dict[str, object]) -> bytes:
    """Return an event's arguments as a JSON object, or no bytes if there are none.

    A value that is too large or cannot be printed keeps its key, with a placeholder.
    """
    members = []
    room = MAX_ARGS_CHARACTERS
    for key, value in args.items():
        try:
            text = encode(value, room)
        except _TooLargeError:
            text = '"<too large>"'
        except Exception as error:
            raise_if_from_handler(error)
            text = _quote(f"<unprintable {type(value).__name__}>")
        members.append(f"{_quote(as_name(key))}:{text}")
        room -= len(members[-1])
        if room < 0:
            break
    return ("{" + ",".join(members) + "}").encode() if members else b""


def encode(value: Any, room: int = MAX_ARGS_CHARACTERS, depth: int = 0) -> str:
    """Return one value as JSON. Raises if that would take more than `room` characters."""
    if value is None or isinstance(value, bool):
        text = {None: "null", True: "true", False: "false"}[value]
    elif isinstance(value, int):
        text = int.__repr__(value)
    elif isinstance(value, float):
        text = float.__repr__(value)
        text = _NOT_FINITE.get(text, text)
    elif isinstance(value, Encoded):
        text = value
    elif isinstance(value, str):
        text = _quote(value[: room + 1])
    elif isinstance(value, bytes):
        text = _quote(repr(value[: room + 1]))
    elif depth >= _MAX_DEPTH:
        text = '"<too deep>"'
    elif isinstance(value, dict):
        # Not a generator: one that an exception leaves behind swallows the next as it is closed.
        pairs = map(_with_key, value.items())
        text = "{" + _encode_members(pairs, room, depth) + "}"
    elif isinstance(value, (list, tuple, set, frozenset, range)):
        text = "[" + _encode_members(map(_without_key, value), room, depth) + "]"
    else:
        text = encode(_stand_in(value), room, depth + 1)
    if len(text) > room:
        raise _TooLargeError
    return text


def _with_key(member: tuple[object, object]) -> tuple[str, object]:
    key, item = member
    return _quote(as_name(key)) + ":", item


def _without_key(item: object) -> tuple[str, object]:
    return "", item


def _stand_in(value: Any) -> object:
    """Return what is recorded in the place of an object that JSON has no type for."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return repr(value)
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    # Reading a tensor's values would wait for its device.
    return f"{type(value).__name__}(shape={tuple(value.shape)}, dtype={value.dtype})"


def _encode_members(members: Iterable[tuple[str, object]], room: int, depth: int) -> str:
    """Join the items of an array or an object. Each comes with its label: `"key":` or nothing."""
    parts = []
    for label, item in members:
        parts.append(label + encode(item, room, depth + 1))
        room -= len(parts[-1]) + 1
    return ",".join(parts)


def _quote(text: str) -> str:
    return '"' + escape_surrogates(text).translate(_ESCAPES) + '"'
