"""Leaves credentials out of what a job has recorded.

It runs in the shipper and not at the span, which so costs no more. It goes by the name that a value
has and by the form of a URL: a credential with neither is not found.
"""

from __future__ import annotations

import json
import re
from typing import Any

REDACTED = "<redacted>"

# Whatever is redacted has one of these. To look for them is much quicker than to match it.
_SIGNS = (
    *("token", "pass", "pwd", "secret", "key", "credential", "auth", "cookie", "sig"),
    *("bearer", "://"),
)
_TOKEN_COUNT = re.compile(r'tokens":[0-9]')
_KEY_KINDS = "api|access|secret|private|account|client|auth|license|signing|encryption|sas|wandb"
_TOKENIZERS = "".join(
    f"(?<!{kind}_)" for kind in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
)
_NAME_END = rf"""
    (?: {_TOKENIZERS} token | (?:api|access|auth|hf)[_-]?tokens
      | pass(?:word|wd|phrase)s? | [_-]p(?:ass|wd)(?<!ward_pass) | secrets? | credentials?
      | (?:{_KEY_KINDS})[_-]?keys? | authorization | (?<![a-z])auth | cookies?
      | x-\w{{3,4}}-signature | [?&]sig(?:nature)?
    ) (?: [_-]?(?:value|str|string|base|[0-9]+) )?
"""
_FLAGS = re.IGNORECASE | re.VERBOSE
_SECRET_NAME = re.compile(rf"{_NAME_END} $", _FLAGS)
# As in a repr, a header, a command line or a query: name='x', 'name': 'x', --name x, ('name', 'x').
_LABEL = re.compile(
    rf"""(?P<name>{_NAME_END}) (?: \\*['"]? \s*[=:]\s* | \\*['"],\s* | (?P<space>[ ]+) )""", _FLAGS
)
_FLAG_START = re.compile(r"(?<![\w-])--?[\w.-]*$")
_LONGEST_FLAG = 100
_PAIR_START = re.compile(r"""(?:[(\[]\s*\\*['"]|--)[\w.-]*$""")
# Text may have been escaped more than once, so no quote after a backslash is taken for its end.
_QUOTED = re.compile(r"""b?(\\{0,7}['"]).*?(?:(?<!\\)\1(?![^\s,;&)\]}'"\\])|$)""", re.DOTALL)
_OPENING = re.compile(r"[\w.]*[(\[{]")
_BARE = re.compile(r"""(?:(?:bearer|basic|token)[ ]+)?[^\s'"&]*[^\s'"&,;)\]}]""", re.IGNORECASE)
_NO_SECRET = re.compile(r"None|True|False|null|true|false|--.*")
_NUMBER = re.compile(r"-?[0-9.]{1,12}")
_URL_PASSWORD = re.compile(r"""(://[^\s/:'"]{0,256}:)(?![0-9]{1,5}[/?,])[^\s'"]{1,2048}@""")
_URL_TOKEN = re.compile(r"""(https?://)[^\s/:@'"]{20,2048}@""")  # in the place of the user's name
_BEARER = re.compile(r"(\bbearer +)[\w.~+/=-]{8,}", re.IGNORECASE)


def may_have_credentials(text: str) -> bool:
    """A quick look, which many texts can share if they are joined."""
    # Counts of tokens and the keys of flows are in many events of many jobs.
    rest = _TOKEN_COUNT.sub("", text.lower()).replace('{"key":', "")
    return any(sign in rest for sign in _SIGNS)


def redact_arguments(text: str) -> str:
    """Takes an event's JSON. It comes back as it was unless something is left out."""
    if not may_have_credentials(text):
        return text
    try:
        arguments = json.loads(text)
        redacted = _redact(arguments, "")
    except (ValueError, RecursionError):
        return redact_text(text)
    if redacted == arguments:
        return text
    return json.dumps(redacted, ensure_ascii=False, separators=(",", ":"))


def redact_text(text: str) -> str:
    parts: list[str] = []
    copied_to = 0
    for label in _LABEL.finditer(text):
        if label.start() >= copied_to and _is_label(label):
            start, end = label.end(), _value_end(text, label.end())
            if _is_secret(label["name"], text[start:end]):
                quote = text[start] if text[start] in "'\"" else ""
                parts += text[copied_to:start], quote, REDACTED, quote
                copied_to = end
    text = "".join(parts) + text[copied_to:]
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}@", text)
    text = _URL_TOKEN.sub(rf"\1{REDACTED}@", text)
    return _BEARER.sub(rf"\1{REDACTED}", text)


def _redact(value: Any, secret_name: str) -> Any:
    """`secret_name` is that of the credential that the value is in, if any."""
    if isinstance(value, dict):
        return {
            redact_text(name): _redact(item, name if _SECRET_NAME.search(name) else secret_name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        names = ["", *(_name_in_list(value, place) for place in range(len(value) - 1))]
        return [_redact(item, name or secret_name) for name, item in zip(names, value)]
    if secret_name and _is_secret(secret_name, json.dumps(value)) and value != "":
        return REDACTED
    return redact_text(value) if isinstance(value, str) else value


def _name_in_list(items: list[Any], place: int) -> str:
    """The item, if it names the next one as a credential: it is a flag, or the first of a pair."""
    item = items[place]
    if isinstance(item, str) and (item.startswith("-") or len(items) == 2):
        return item if _SECRET_NAME.search(item) else ""
    return ""


def _is_label(label: re.Match[str]) -> bool:
    """A space follows only a flag's name, and a comma that of a flag or of a pair."""
    before = label.string[max(label.start() - _LONGEST_FLAG, 0) : label.end("name")]
    if label["space"]:
        return bool(_FLAG_START.search(before))
    return not label[0].rstrip().endswith(",") or bool(_PAIR_START.search(before))


def _is_secret(name: str, value: str) -> bool:
    """A number can be a password. Under `token` it is a model's."""
    if not value or _NO_SECRET.fullmatch(value):
        return False
    return not (_NUMBER.fullmatch(value) and "token" in name.lower())


def _value_end(text: str, start: int) -> int:
    if quoted := _QUOTED.match(text, start):
        return quoted.end()
    if opening := _OPENING.match(text, start):
        return _group_end(text, opening.end())
    bare = _BARE.match(text, start)
    return bare.end() if bare else start


def _group_end(text: str, place: int) -> int:
    """Past the bracket that closes the one before `place`."""
    depth = 1
    while depth and place < len(text):
        if quoted := _QUOTED.match(text, place):
            place = quoted.end()
        else:
            depth += (text[place] in "([{") - (text[place] in ")]}")
            place += 1
    return place
