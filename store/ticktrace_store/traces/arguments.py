"""An event's arguments as a trace has them."""

import json
from functools import lru_cache

# Not as ASCII: Perfetto refuses a whole file for one escaped surrogate pair.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
from_json = json.JSONDecoder(parse_constant=str).decode


@lru_cache(maxsize=4096)
def with_step(text: str, step: int | None, unfinished: int) -> str:
    """The user's arguments with ours. Where they clash, the user's gets the prefix `user_`."""
    ours: dict[str, object] = {} if step is None else {"step": step}
    if unfinished:
        ours["unfinished"] = True
    try:
        args = from_json(text)
        if not ours and type(args) is dict and not any(w in text for w in ("\\u", "NaN", "Inf")):
            return text
        for name in ours.keys() & args.keys():
            if args[name] != ours[name]:
                args[f"user_{name}"] = args[name]
        return to_json(args | ours)
    except (ValueError, AttributeError, RecursionError):  # It is not from one of our producers.
        return to_json({"text": text} | ours)
