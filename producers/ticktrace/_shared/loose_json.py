"""Decodes JSON as profilers write it, for captures and for the importers.

PyTorch pastes names between quotes without escaping them, so a string may hold quotes, backslashes
and control characters. It prints `inf` and `nan` as C does, and other tools leave trailing commas.
The standard library decodes every value that is sound. Only an object or an array with a fault in
it is walked here.
"""

from __future__ import annotations

import json
import re
from typing import Any, Callable, NamedTuple

LOOKAHEAD = 1 << 18
"""How many characters are searched for the end of a string that has unescaped quotes."""

# The standard library counts the lines before each fault, so it is first shown only a little text.
_WINDOW = 4096
_LONGEST_TOKEN = 64

_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_FINITE = re.compile(r"[-+]?(?:inf(?:inity)?|nan(?:\(\w*\))?)(?!\w)", re.IGNORECASE)
_QUOTED = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRING = re.compile(_QUOTED, re.DOTALL)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

_KEY = rf"{_QUOTED}\s*:"
_VALUE = r'(?:["{\[\d]|[-+]?(?i:\d|inf|nan)|true|false|null)'
_AFTER_BRACKET = rf"(?:\s*,?\s*[}}\]])*\s*(?:,?\s*(?:\Z|\{{)|,\s*{_VALUE})"
# What may follow a string, by the bracket that closes the object or the array around it.
_AFTER_STRING = {
    "}": re.compile(rf"\s*(?:,\s*{_KEY}|,?\s*\}}{_AFTER_BRACKET})", re.DOTALL),
    "]": re.compile(rf"\s*(?:,\s*{_VALUE}|,?\s*\]{_AFTER_BRACKET})", re.DOTALL),
}
# After a string's first quote, these show that it has ended and the JSON after it is broken.
_BROKEN_MEMBER = re.compile(
    r'\s*"[^",]*"\s*:'  # no comma
    r'|\s*,\s*"\w+"\s+["{\[\d]'  # no colon
    r"|\s*,\s*'?\w+'?\s*:"  # no double quotes around the key
)
_LINE_END = re.compile(r",?[ \t]*[\r\n]")
_LANDMARK = re.compile(
    r'(?P<next_event>"(?:ph|traceEvents)"\s*:)'
    r'|(?P<event_key>(?:"(?:pid|tid|ts|dur)|,\s*"(?:name|cat|args))(?="\s*:))'
    r'|["{}]'
)

# A path such as torch\nn\functional.py is sound JSON, in which each separator reads as an escape.
_DISGUISED_PATH = re.compile(
    r'"[\w.:-]+(?:\\[bfnrt][\w .-]+)+\.py\(\d+\)'  # a Python frame
    r'|"[C-H]:(?:\\[bfnrt][\w.-]+)+"'  # a path from one of the usual drives
    r'|"[^"\\]*\b[C-Z]:(?:\\[bfnrt][\w-]+){2,}\.\w'  # a file on a drive, among other words
)
_HINT_OF_PATH = re.compile(r"\\(?:[bfnrt][\w -]+\.py\(|(?<=[C-Z]:\\)[bfnrt])")


class NotJson(ValueError):
    """The text has a fault that cannot be mended. `at` is its place in the text."""

    def __init__(self, cause: str, at: int) -> None:
        super().__init__(f"character {at}: {cause}")
        self.cause = cause
        self.at = at


class EndlessString(NotJson):
    """The text ends inside a string. `at` is where that string begins."""

    def __init__(self, at: int) -> None:
        super().__init__("a string has no end", at)


class Decoded(NamedTuple):
    """A value, where it ends in the text, and where each string in it begins that was mended."""

    value: Any
    end: int
    mended: list[int]


def has_disguised_path(text: str) -> bool:
    """Whether JSON holds a Windows path whose bare backslashes would all be read as escapes."""
    if "\\" not in text:
        return False
    for hint in _HINT_OF_PATH.finditer(text):
        if _DISGUISED_PATH.match(text, text.rfind('"', 0, hint.start())):
            return True
    return False


class Decoder:
    """Makes fractions with `parse_float`. NaN and infinity become strings, spelled as written."""

    def __init__(self, parse_float: Callable[[str], Any] = float) -> None:
        self._strict = json.JSONDecoder(parse_float=parse_float, parse_constant=str)
        self._with_control_characters = json.JSONDecoder(strict=False)

    def decode(self, text: str, at: int = 0, closer: str = "]") -> Decoded:
        """The value that begins at `at`, in an object or array that `closer` will close.

        Raises NotJson. A result or a fault within LOOKAHEAD of the end may change with more text.
        """
        at = _after_space(text, at)
        if text.startswith('"', at):
            return self._string(text, at, closer)
        if word := _NOT_FINITE.match(text, at):
            return Decoded(word[0], word.end(), [])
        if sound := self._sound(text, at):
            return sound
        if text.startswith("{", at):
            return self._container(text, at, "}")
        if text.startswith("[", at):
            return self._container(text, at, "]")
        raise NotJson("expected a value", at)

    def small(self, text: str, at: int) -> Decoded | None:
        """The object or array that begins at `at`, if it is sound and has a few kB at most."""
        try:
            value, length = self._strict.raw_decode(text[at : at + _WINDOW])
        except json.JSONDecodeError:
            return None
        return Decoded(value, at + length, [])

    def key(self, text: str, at: int) -> Decoded:
        """An object's key. It may have bare backslashes, but no bare quotes."""
        if quoted := _STRING.match(text, at):
            return self._unescaped(text, at, quoted.end())
        if text.startswith('"', at):
            raise EndlessString(at)
        raise NotJson("expected a key in double quotes", at)

    def _sound(self, text: str, at: int) -> Decoded | None:
        """The value that begins at `at`, of any size, if it needs no mending."""
        for window in (_WINDOW, len(text) - at):
            piece = text[at : at + window]
            try:
                value, length = self._strict.raw_decode(piece)
            except json.JSONDecodeError as error:
                if error.pos > window - _LONGEST_TOKEN or error.msg.startswith("Unterminated"):
                    continue
                return None
            if has_disguised_path(piece[:length]) or _UNDECODED_BYTE.search(piece, 0, length):
                return None
            if length < window or at + window >= len(text):  # Otherwise a number may go on.
                return Decoded(value, at + length, [])
        return None

    def _container(self, text: str, at: int, closer: str) -> Decoded:
        keys = []
        values = []
        mended = []
        at = _after_space(text, at + 1)
        while not text.startswith(closer, at):
            if closer == "}":
                key = self.key(text, at)
                keys.append(key.value)
                mended += key.mended
                at = _after(":", text, key.end)
            member = self.decode(text, at, closer)
            values.append(member.value)
            mended += member.mended
            at = _after_space(text, member.end)
            if not text.startswith(closer, at):
                at = _after(",", text, at)
        return Decoded(dict(zip(keys, values)) if closer == "}" else values, at + 1, mended)

    def _string(self, text: str, at: int, closer: str) -> Decoded:
        quoted = _STRING.match(text, at)
        if quoted and _AFTER_STRING[closer].match(text, quoted.end()):
            return self._unescaped(text, at, quoted.end())
        if end := _end_of_pasted_string(text, at, closer):
            return _as_written(text, at, end)
        if quoted:  # The string is sound, and the fault is in what follows it.
            return self._unescaped(text, at, quoted.end())
        raise EndlessString(at)

    def _unescaped(self, text: str, at: int, end: int) -> Decoded:
        """A string whose end is known. One bad escape shows that no backslash in it is one."""
        quoted = text[at:end]
        if "\\" not in quoted and quoted.isprintable():
            return Decoded(quoted[1:-1], end, [])
        if _DISGUISED_PATH.match(quoted):
            return _as_written(text, at, end)
        try:
            value = self._with_control_characters.decode(quoted)
        except json.JSONDecodeError:
            return _as_written(text, at, end)
        is_garbled = min(quoted) < " " or _UNDECODED_BYTE.search(quoted)
        return Decoded(value, end, [at] if is_garbled else [])


def _as_written(text: str, at: int, end: int) -> Decoded:
    return Decoded(text[at + 1 : end - 1], end, [at])


def _end_of_pasted_string(text: str, at: int, closer: str) -> int | None:
    """Where a string ends whose writer escaped nothing. None if the fault is of another kind.

    It can end at any quote after which the JSON goes on. The first of those wins at which its own
    quotes and braces are paired, or else the very first. It never takes in an event's keys, so a
    broken file is not passed off as one long name.
    """
    first_end = None
    quotes = 0
    open_braces = 0
    for found in _LANDMARK.finditer(text, at + 1, at + LOOKAHEAD):
        end = found.end()
        if found["next_event"] or (found["event_key"] and not open_braces):
            break
        if found[0] == "{":
            open_braces += 1
        elif found[0] == "}":
            if first_end and not open_braces:
                break
            open_braces = max(open_braces - 1, 0)
        elif not quotes and _BROKEN_MEMBER.match(text, end):
            break
        else:
            if found[0] == '"' and _AFTER_STRING[closer].match(text, end):
                is_paired = not open_braces and (quotes % 2 == 0 or _LINE_END.match(text, end))
                if is_paired or not quotes:
                    return end
                first_end = first_end or end
            quotes += 1
    return first_end


def _after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _after(separator: str, text: str, at: int) -> int:
    """Where the text goes on after a comma or a colon that has to come next."""
    at = _after_space(text, at)
    if not text.startswith(separator, at):
        raise NotJson(f"expected {separator!r}", at)
    return _after_space(text, at + 1)
