"""Merges the arguments that a trace adds to an event, `step` and `unfinished`, with the user's."""

import json

import msgspec

from ticktrace_schemas.rows import NO_STEP

# Not as ASCII: Perfetto refuses a whole file for one escaped surrogate pair.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
from_json = json.JSONDecoder(parse_constant=str).decode


class _BuiltinKeys(msgspec.Struct, gc=False):
    """Finds the user's arguments that have a built-in one's name, without decoding any."""

    step: msgspec.Raw = msgspec.Raw()
    unfinished: msgspec.Raw = msgspec.Raw()


_find_builtin_keys = msgspec.json.Decoder(_BuiltinKeys).decode


def builtin_args(step: int, unfinished: int) -> dict[str, object]:
    """Returns the arguments that a trace adds to an event of this step and state."""
    args: dict[str, object] = {}
    if step != NO_STEP:
        args["step"] = step
    if unfinished:
        args["unfinished"] = True
    return args


def needs_reencoding(text: str) -> bool:
    """Whether a user's arguments need `merge`. If not, the built-in ones can be added as text."""
    if text[-1:] != "}" or text[:2] not in ('{"', "{}") or "\\u" in text:
        return True
    try:
        keys = _find_builtin_keys(text)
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
