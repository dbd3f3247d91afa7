"""Merges the arguments that a trace adds to an event, `step` and `unfinished`, with the user's."""

import json

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import NO_STEP, Array
from ticktrace_store.traces import byte_columns

_TEXTS_AT_ONCE = 4096

# Not as ASCII: Perfetto refuses a whole file for one escaped surrogate pair.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
from_json = json.JSONDecoder(parse_constant=str).decode


class _BuiltinKeys(msgspec.Struct, gc=False):
    """Finds the user's arguments that have a built-in one's name, without decoding any."""

    step: msgspec.Raw = msgspec.Raw()
    unfinished: msgspec.Raw = msgspec.Raw()


_builtin_keys_decoder = msgspec.json.Decoder(_BuiltinKeys)


def builtin_args(step: int, unfinished: int) -> dict[str, object]:
    """Returns the arguments that a trace adds to an event of this step and state."""
    args: dict[str, object] = {}
    if step != NO_STEP:
        args["step"] = step
    if unfinished:
        args["unfinished"] = True
    return args


def need_reencoding(texts: pa.ChunkedArray) -> Array:
    """Returns which fragments of a column of users' arguments need `merge`.

    To the others, the built-in arguments can be added as text.
    """
    answers = [np.zeros(0, bool)]
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts.slice(start, _TEXTS_AT_ONCE).combine_chunks()
        if _are_all_plain(some):
            answers.append(np.zeros(len(some), bool))
        else:
            answers.append(np.array(list(map(_needs_reencoding, some.to_pylist()))))
    return np.concatenate(answers)


def _are_all_plain(texts: pa.Array) -> bool:
    """A quick test of many texts, which passes only if none needs `merge`."""
    begins_well = pc.or_(pc.starts_with(texts, '{"'), pc.starts_with(texts, "{}"))
    if pc.and_(begins_well, pc.ends_with(texts, "}")).false_count:
        return False
    if byte_columns.has_byte(texts, b"\\").any():
        return False
    # No JSON value has a newline between "}" and "{", so each text has at least one of its own.
    lines = byte_columns.to_buffer(byte_columns.join(texts, b"\n"))
    try:
        found_keys = _builtin_keys_decoder.decode_lines(lines)
    except (ValueError, RecursionError):
        return False
    return found_keys == [_BuiltinKeys()] * len(texts)


def _needs_reencoding(text: bytes) -> bool:
    if not (text.startswith((b'{"', b"{}")) and text.endswith(b"}")) or b"\\u" in text:
        return True
    try:
        keys = _builtin_keys_decoder.decode(text)
    except (ValueError, RecursionError):
        return True
    return bool(keys.step or keys.unfinished)


def merge(text: str, step: int, unfinished: bool) -> str:
    """Adds the built-in arguments to the user's JSON. In a clash, the user's gets `user_` first."""
    builtin = builtin_args(step, unfinished)
    try:
        args = from_json(text)
        for name in builtin.keys() & args.keys():
            if args[name] != builtin[name]:
                args[f"user_{name}"] = args[name]
        return to_json(args | builtin)
    except (ValueError, AttributeError, RecursionError):  # It is not from one of our producers.
        return to_json({"text": text} | builtin)
