"""An event's arguments as a trace has them."""

import json

import msgspec

from ticktrace_schemas.rows import NO_STEP

# Not as ASCII: Perfetto refuses a whole file for one escaped surrogate pair.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
from_json = json.JSONDecoder(parse_constant=str).decode


class _Ours(msgspec.Struct, gc=False):
    step: msgspec.Raw = msgspec.Raw()
    unfinished: msgspec.Raw = msgspec.Raw()


_find_ours = msgspec.json.Decoder(_Ours).decode


def is_odd(text: str) -> bool:
    """Unless it is, ours can be added to it as text."""
    if text[-1:] != "}" or text[:2] not in ('{"', "{}") or "\\u" in text:
        return True
    try:
        found = _find_ours(text)
    except (ValueError, RecursionError):
        return True
    return bool(found.step or found.unfinished)


def with_ours(text: str, step: int, unfinished: bool) -> str:
    """Where they clash, the user's gets the prefix `user_`."""
    ours: dict[str, object] = {} if step == NO_STEP else {"step": step}
    if unfinished:
        ours["unfinished"] = True
    try:
        args = from_json(text)
        for name in ours.keys() & args.keys():
            if args[name] != ours[name]:
                args[f"user_{name}"] = args[name]
        return to_json(args | ours)
    except (ValueError, AttributeError, RecursionError):  # It is not from one of our producers.
        return to_json({"text": text} | ours)
