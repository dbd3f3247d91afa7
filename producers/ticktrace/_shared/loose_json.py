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

LOOKAHEAD_CHARACTERS = 1 << 18
"""How many characters are searched for the end of a string that has unescaped quotes."""

# The standard library counts the lines before each fault, so it is first shown only a little text.
_WINDOW_CHARACTERS = 4096
_MAX_TOKEN_CHARACTERS = 64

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
    """The text has a fault that cannot be mended. `position` is its position in the text."""

    def __init__(self, cause: str, position: int) -> None:
        super().__init__(f"character {position}: {cause}")
        self.cause = cause
        self.position = position


class UnterminatedString(NotJson):
    """The text ends inside a string. `position` is where that string begins."""

    def __init__(self, position: int) -> None:
        super().__init__("a string has no end", position)


class Decoded(NamedTuple):
    """A decoded value, where it ends in the text, and where each mended string in it begins."""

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
    """A JSON decoder that mends the faults that profilers make.

    It makes fractions with `parse_float`. NaN and infinity become strings, spelled as written.
    """

    def __init__(self, parse_float: Callable[[str], Any] = float) -> None:
        self._strict = json.JSONDecoder(parse_float=parse_float, parse_constant=str)
        self._with_control_characters = json.JSONDecoder(strict=False)

    def decode(self, text: str, start: int = 0, closer: str = "]") -> Decoded:
        """Decode the value at `start`, in an object or array that `closer` will close.

        Raises NotJson. More text may change a result or a fault that lies within
        LOOKAHEAD_CHARACTERS of the end.
        """
        start = _skip_space(text, start)
        if text.startswith('"', start):
            return self._string(text, start, closer)
        word = _NOT_FINITE.match(text, start)
        if word:
            return Decoded(word[0], word.end(), [])
        sound = self._sound(text, start)
        if sound:
            return sound
        if text.startswith("{", start):
            return self._container(text, start, "}")
        if text.startswith("[", start):
            return self._container(text, start, "]")
        raise NotJson("expected a value", start)

    def decode_small(self, text: str, start: int) -> Decoded | None:
        """Decode the object or array at `start`, if it is sound and has a few kB at most."""
        try:
            value, length = self._strict.raw_decode(text[start : start + _WINDOW_CHARACTERS])
        except json.JSONDecodeError:
            return None
        return Decoded(value, start + length, [])

    def decode_key(self, text: str, start: int) -> Decoded:
        """Decode an object's key. It may have bare backslashes, but no bare quotes."""
        quoted = _STRING.match(text, start)
        if quoted:
            return self._unescaped(text, start, quoted.end())
        if text.startswith('"', start):
            raise UnterminatedString(start)
        raise NotJson("expected a key in double quotes", start)

    def _sound(self, text: str, start: int) -> Decoded | None:
        """Decode the value at `start`, of any size, if it needs no mending."""
        for window in (_WINDOW_CHARACTERS, len(text) - start):
            piece = text[start : start + window]
            try:
                value, length = self._strict.raw_decode(piece)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > window - _MAX_TOKEN_CHARACTERS
                if is_near_end or error.msg.startswith("Unterminated"):  # The window has cut it.
                    continue
                return None
            if has_disguised_path(piece[:length]) or _UNDECODED_BYTE.search(piece, 0, length):
                return None
            if length < window or start + window >= len(text):  # Otherwise a number may go on.
                return Decoded(value, start + length, [])
        return None

    def _container(self, text: str, start: int, closer: str) -> Decoded:
        """Decode an object or an array one member at a time, since one of them has a fault."""
        is_object = closer == "}"
        keys = []
        values = []
        mended = []
        position = _skip_space(text, start + 1)
        while not text.startswith(closer, position):
            if is_object:
                key = self.decode_key(text, position)
                keys.append(key.value)
                mended += key.mended
                position = _skip_separator(":", text, key.end)
            member = self.decode(text, position, closer)
            values.append(member.value)
            mended += member.mended
            position = _skip_space(text, member.end)
            if not text.startswith(closer, position):
                position = _skip_separator(",", text, position)
        return Decoded(dict(zip(keys, values)) if is_object else values, position + 1, mended)

    def _string(self, text: str, start: int, closer: str) -> Decoded:
        quoted = _STRING.match(text, start)
        if quoted and _AFTER_STRING[closer].match(text, quoted.end()):
            return self._unescaped(text, start, quoted.end())
        end = _end_of_pasted_string(text, start, closer)
        if end:
            return _as_written(text, start, end)
        if quoted:  # The string is sound, and the fault is in what follows it.
            return self._unescaped(text, start, quoted.end())
        raise UnterminatedString(start)

    def _unescaped(self, text: str, start: int, end: int) -> Decoded:
        """Decode a string whose end is known. One bad escape makes all its backslashes literal."""
        quoted = text[start:end]
        if "\\" not in quoted and quoted.isprintable():
            return Decoded(quoted[1:-1], end, [])
        if _DISGUISED_PATH.match(quoted):
            return _as_written(text, start, end)
        try:
            value = self._with_control_characters.decode(quoted)
        except json.JSONDecodeError:
            return _as_written(text, start, end)
        is_garbled = min(quoted) < " " or _UNDECODED_BYTE.search(quoted)
        return Decoded(value, end, [start] if is_garbled else [])


def _as_written(text: str, start: int, end: int) -> Decoded:
    return Decoded(text[start + 1 : end - 1], end, [start])


def _end_of_pasted_string(text: str, start: int, closer: str) -> int | None:
    """Find the end of a string whose writer escaped nothing, or None for another fault.

    It can end at any quote after which the JSON goes on. The first of those wins at which its own
    quotes and braces are paired, or else the very first. It never takes in an event's keys, so a
    broken file is not passed off as one long name.
    """
    first_end = None
    quotes = 0
    open_braces = 0
    for landmark in _LANDMARK.finditer(text, start + 1, start + LOOKAHEAD_CHARACTERS):
        end = landmark.end()
        if landmark["next_event"] or (landmark["event_key"] and not open_braces):
            break
        if landmark[0] == "{":
            open_braces += 1
        elif landmark[0] == "}":
            if first_end and not open_braces:
                break
            open_braces = max(open_braces - 1, 0)
        elif not quotes and _BROKEN_MEMBER.match(text, end):
            break
        else:
            if landmark[0] == '"' and _AFTER_STRING[closer].match(text, end):
                is_paired = not open_braces and (quotes % 2 == 0 or _LINE_END.match(text, end))
                if is_paired or not quotes:
                    return end
                first_end = first_end or end
            quotes += 1
    return first_end


def _skip_space(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]


def _skip_separator(separator: str, text: str, start: int) -> int:
    """Return where the text goes on after a comma or a colon that has to come next."""
    start = _skip_space(text, start)
    if not text.startswith(separator, start):
        raise NotJson(f"expected {separator!r}", start)
    return _skip_space(text, start + 1)
