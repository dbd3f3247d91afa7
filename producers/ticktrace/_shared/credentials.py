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
_KEY_KINDS = (
    "api|access|secret|private|account|client|auth|license|signing|encryption|master|app|service"
    "|subscription|ssh|gpg|sas|aws|hf|wandb|comet|openai|anthropic"
)
_TOKEN_KINDS = "api|access|auth|bearer|session|hf|hub|gh|github|gitlab"
_LOGIN_KINDS = "db|pg|mysql|redis|user|admin|root|smtp|mail|ftp|proxy|http|sasl|key|store"
# A clear word may have more after it, as in DB_PASSWORD_PROD. Any other has to end the name.
_NAME_END = rf"""
    (?: (?: pass(?:word|wd|phrase)s? | secrets? | (?:{_KEY_KINDS})[_-]?keys?
          | (?:{_TOKEN_KINDS})[_-]?tokens? ) (?: [_-]\w{{1,32}} )?
      | token | credentials? | authorization | (?<![a-z])auth | cookies? | (?<![a-z])pwd
      | (?:{_LOGIN_KINDS})[_-]?pass | (?<![\w ])(?<!\w-)pass
      | x-\w{{3,4}}-signature | [?&]sig(?:nature)?
    ) (?: [_-]?(?:value|str|string|[0-9]+) )?
"""
_FLAGS = re.IGNORECASE | re.VERBOSE
_SECRET_NAME = re.compile(rf"{_NAME_END} '? $", _FLAGS)  # A key that is bytes ends in a quote.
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
_HEADER = re.compile(r"""[^\r\n'"]+""")
_BARE = re.compile(r"""(?:(?!&[\w-]+=)[^\s'"])*[^\s'"&,;)\]}]""")
# Nothing, a switch, the next flag, or one of a tokenizer's special tokens.
_NO_SECRET = re.compile(r"|None|True|False|--.*|</?\|?\w{1,20}\|?>|\[[A-Z]{1,8}\]")
_NUMBER = re.compile(
    r"-?(?:[0-9]{1,15}|[0-9]*\.[0-9]+)(?:e[-+]?[0-9]+)?|-?inf(?:inity)?|nan", re.IGNORECASE
)
_URL_PASSWORD = re.compile(
    r"""(://[^\s/:'"]{0,256}:)(?![0-9]{1,5}[/?,])[^\s"]{1,2048}@(?!sha256:)"""
)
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


def redact_name(name: str) -> str:
    """An event's name is prose, in which `token: decode` is no credential."""
    return redact_text(name) if "=" in name or "://" in name else name


def redact_text(text: str) -> str:
    parts: list[str] = []
    copied_to = 0
    for label in _LABEL.finditer(text):
        if label.start() >= copied_to and _is_label(label):
            start, end = label.end(), _value_end(label)
            if _is_secret(label["name"], text[start:end].strip("'\"")):
                quote = text[start] if text[start] in "'\"" else ""
                parts += text[copied_to:start], quote, REDACTED, quote
                copied_to = end
    text = "".join(parts) + text[copied_to:]
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}@", text)
    text = _URL_TOKEN.sub(rf"\1{REDACTED}@", text)
    return _BEARER.sub(rf"\1{REDACTED}", text)


def _redact(value: Any, secret_name: str, is_in_list: bool = False) -> Any:
    """`secret_name` is that of the credential that the value is in, if any."""
    if isinstance(value, dict):
        names = {key: _if_secret(key) for key in value}
        names["value"] = _if_secret(value.get("name"))  # as Kubernetes lists variables
        return {redact_text(k): _redact(item, names[k] or secret_name) for k, item in value.items()}
    if isinstance(value, list):
        is_pair = is_in_list and len(value) == 2
        before = [item if is_pair or _is_flag(item) else "" for item in ["", *value]]
        pairs = zip(before, value)
        return [_redact(item, _if_secret(name) or secret_name, True) for name, item in pairs]
    if secret_name and _is_secret(secret_name, str(value)):
        return REDACTED
    return redact_text(value) if isinstance(value, str) else value


def _is_flag(item: object) -> bool:
    return isinstance(item, str) and item.startswith("-")


def _if_secret(name: object) -> str:
    return name if isinstance(name, str) and _SECRET_NAME.search(name) else ""


def _is_label(label: re.Match[str]) -> bool:
    """A space follows only a flag's name, and a comma that of a flag or of a pair."""
    before = label.string[max(label.start() - _LONGEST_FLAG, 0) : label.end("name")]
    if label["space"]:
        return bool(_FLAG_START.search(before))
    return not label[0].rstrip().endswith(",") or bool(_PAIR_START.search(before))


def _is_secret(name: str, value: str) -> bool:
    """Digits can be a password. Under `token` or `pass` they count something."""
    if _NUMBER.fullmatch(value):
        return value.isdecimal() and "token" not in name.lower() and name.lower() != "pass"
    return not _NO_SECRET.fullmatch(value)


def _value_end(label: re.Match[str]) -> int:
    text, start = label.string, label.end()
    if quoted := _QUOTED.match(text, start):
        return quoted.end()
    if opening := _OPENING.match(text, start):
        return _group_end(text, opening.end())
    is_header = ":" in label[0] and label["name"].lower() in ("authorization", "cookie")
    rest = (_HEADER if is_header else _BARE).match(text, start)
    return rest.end() if rest else start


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
