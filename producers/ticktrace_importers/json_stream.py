"""Reads a JSON file, and a Chrome trace's entries a chunk at a time, in bounded memory.

A chunk that is strict JSON is decoded at once. Any other is walked value by value with the loose
decoder, which takes what real files have: `inf`, a trailing comma, a name that is not escaped.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Container, Iterator
from decimal import Decimal
from io import BufferedReader
from pathlib import Path
from typing import Any

from ticktrace._shared import loose_json
from ticktrace_importers import entries, files
from ticktrace_importers.entries import Entry
from ticktrace_schemas.errors import BadInput

MAX_VALUE_CHARACTERS = 128 << 20
_CHUNK = 1 << 19  # A chunk's events mostly fit in one record.
_CUTS_TRIED = 3
_TAIL = 1 << 14
_LONGEST_TOKEN = 64
_SPACE = re.compile(r"[ \t\r\n]*")
_SPACE_OR_COMMA = re.compile(r"[ \t\r\n,]*")
_FIRST_KEY = re.compile(r'\{\s*"\w*"')
_BETWEEN_OBJECTS = re.compile(r"\}\s*,\s*(?=\{)")
_LINE_END = re.compile(r"(?<=\})\s*\n\s*(?=\{)")
_CLOSERS = {"{": "}", "[": "]"}
_decoder = loose_json.Decoder(parse_float=Decimal)  # Decimal keeps timestamps out of floats.


class JsonReader:
    """Reads one file, once.

    `progress` is told how far into the file, as it is on disk, reading has come. `wanted` has the
    top-level keys to keep in `fields`, in lower case. Without it, all are kept.
    """

    def __init__(
        self,
        file: BufferedReader,
        name: str,
        progress: Callable[[int], None] = lambda at: None,
        wanted: Container[str] | None = None,
    ) -> None:
        self.fields: dict[str, Any] = {}  # It is whole only after the last chunk.
        self.has_entries = False
        self.digest = hashlib.sha256()
        self._name = name
        self._progress = progress
        self._wanted = wanted
        self._file = file
        self._content = files.content(file)
        self._encoding = ""
        self._text_decoder: codecs.IncrementalDecoder | None = None
        self._text = ""
        self._at = 0
        self._chunk_at = 0  # The text is kept from here on.
        self._bytes_read = 0
        self._lines_before = 0
        self._ended = False
        self._mended_strings = 0
        self._first_mended = ""

    def chunks(self) -> Iterator[list[Entry]]:
        """The entries of `traceEvents`, of a bare array, or of JSON Lines."""
        first = self._peek(_SPACE)
        try:
            if first == "[":
                yield from self._array(may_be_unclosed=True)
            elif first == "{":
                yield from self._object()
            else:
                cause = f"starts with {first!r}, expected {{ or [" if first else "is empty"
                raise self._error(cause)
        except RecursionError:
            raise self._error("a value is too deep") from None
        if self._peek(_SPACE_OR_COMMA):
            raise self._error("more text follows the end of the JSON")

    @property
    def warning(self) -> str:
        """Tells of the strings that had to be mended. It is empty if there were none."""
        if not self._mended_strings:
            return ""
        count = "1 string" if self._mended_strings == 1 else f"{self._mended_strings:,} strings"
        return (
            f"mended {count} with unescaped quotes, backslashes or control characters, or bytes"
            f" that are not text; the first is at {self._first_mended}"
        )

    def error_at(self, entry: int, cause: str) -> BadInput:
        """An error that names the place of this entry of the chunk that was given last."""
        self._at = self._chunk_at
        for _ in range(entry):
            self._value("]")
            self._peek(_SPACE_OR_COMMA)
        return self._error(cause)

    def _error(self, cause: str, at: int | None = None) -> BadInput:
        return BadInput(f"{self._name}: {self._place(self._at if at is None else at)}: {cause}")

    def _place(self, at: int) -> str:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        after = len(self._text[at:].encode(self._encoding, "replace"))
        byte = self._bytes_read - after + len("".encode(self._encoding))
        return f"line {line}, byte {byte}"

    def _object(self) -> Iterator[list[Entry]]:
        self._chunk_at = self._at
        self._at += 1
        while self._expect(_SPACE_OR_COMMA, '"}') == '"':
            key = self._key()
            if key == "traceEvents" and self._peek(_SPACE) == "[":
                yield from self._array(may_be_unclosed=False)
            elif self._wanted is None or key.lower() in self._wanted or key in entries.FIELDS:
                self.fields[key] = self._value("}")
            else:
                self._skip("}")
        self._at += 1
        if not self.has_entries and "ph" in self.fields:  # JSON Lines: that was the first entry.
            first = entries.of(self.fields)
            self.fields = {}
            self.has_entries = True
            yield [first]
            while self._peek(_SPACE_OR_COMMA):
                yield self._chunk(in_lines=True)

    def _array(self, may_be_unclosed: bool) -> Iterator[list[Entry]]:
        self._at += 1
        self.has_entries = True
        while (first := self._peek(_SPACE_OR_COMMA)) != "]":
            if not first and may_be_unclosed:
                return
            yield self._chunk(in_lines=False)
        self._at += 1

    def _chunk(self, in_lines: bool) -> list[Entry]:
        self._chunk_at = self._at
        if len(self._text) - self._at < _CHUNK // 2 and not self._ended:
            self._read_more()
        for cut in self._cuts():
            text = self._text[self._at : cut].rstrip(" \t\r\n,")
            if loose_json.has_disguised_path(text):
                break
            if found := entries.decode(_LINE_END.sub(",", text) if in_lines else text):
                self._at = cut
                return found
        length = len(self._text) - self._at
        found = [entries.of(self._value("]"))]
        while self._at - self._chunk_at < length and self._peek(_SPACE_OR_COMMA) not in ("", "]"):
            found.append(entries.of(self._value("]")))
        return found

    def _cuts(self) -> Iterator[int]:
        """Late places where an entry seems to begin. A wrong guess leaves no valid JSON."""
        cut = len(self._text)
        if start := _FIRST_KEY.match(self._text, self._at):
            for _ in range(_CUTS_TRIED):
                if (cut := self._text.rfind(start[0], self._at + 1, cut)) < 0:
                    break
                yield cut
        # Entries need not all begin with the same key: Ascend's do not.
        tail = max(self._at, len(self._text) - _TAIL)
        gaps = list(_BETWEEN_OBJECTS.finditer(self._text, tail))
        yield from (gap.end() for gap in reversed(gaps[-_CUTS_TRIED:]))

    def _skip(self, closer: str) -> None:
        """Checks the next value and goes past it. A large one is never held whole."""
        own_closer = _CLOSERS.get(self._peek(_SPACE))
        if not own_closer:
            self._value(closer)
        elif small := _decoder.small(self._text, self._at):
            self._at = small.end
        else:
            self._at += 1
            while self._peek(_SPACE_OR_COMMA) != own_closer:
                self._chunk_at = self._at
                if own_closer == "}":
                    self._key()
                self._skip(own_closer)
            self._at += 1

    def _expect(self, skipped: re.Pattern[str], allowed: str) -> str:
        first = self._peek(skipped)
        if not first:
            raise self._error("the file is cut short")
        if first not in allowed:
            raise self._error(f"found {first!r}, expected {' or '.join(allowed)}")
        return first

    def _peek(self, skipped: re.Pattern[str]) -> str:
        """The next character that is not skipped, or "" at the end of the file."""
        while True:
            self._at = skipped.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def _key(self) -> str:
        """Takes an object's next key, and the colon after it."""
        key: str = self._take(_decoder.key)
        self._expect(_SPACE, ":")
        self._at += 1
        return key

    def _value(self, closer: str) -> Any:
        """Takes the next value of the object or array that `closer` will close."""
        return self._take(lambda text, at: _decoder.decode(text, at, closer))

    def _take(self, decode: Callable[[str, int], loose_json.Decoded]) -> Any:
        """Reads on until more text could not change what `decode` makes of the present place."""
        while True:
            try:
                found = decode(self._text, self._at)
            except loose_json.EndlessString as error:
                if self._ended:
                    raise self._error("the file is cut short", error.at) from None
            except loose_json.NotJson as error:
                if self._is_settled(error.at):
                    raise self._not_json(error) from None
            except (ValueError, ArithmeticError) as error:
                raise self._error(f"a value is too large: {error}") from None
            else:
                if self._is_settled(found.end):
                    break
            if len(self._text) - self._at > MAX_VALUE_CHARACTERS:
                raise self._error(f"one value is longer than {MAX_VALUE_CHARACTERS} characters")
            self._read_more()
        if found.mended and not self._mended_strings:
            self._first_mended = self._place(found.mended[0])
        self._mended_strings += len(found.mended)
        self._at = found.end
        return found.value

    def _is_settled(self, at: int) -> bool:
        return self._ended or at < len(self._text) - loose_json.LOOKAHEAD

    def _not_json(self, error: loose_json.NotJson) -> BadInput:
        rest = self._text[error.at :]
        if len(rest) <= _LONGEST_TOKEN and "}" not in rest and "]" not in rest:
            return self._error("the file is cut short", error.at)
        return self._error(f"not JSON: {error.cause}", error.at)

    def _read_more(self) -> None:
        """The present chunk stays, so that an error can be found in it."""
        with files.reading(self._name, self._file):
            more = self._content.read(max(_CHUNK, len(self._text) - self._at))
            if self._text_decoder is None:
                self._encoding = json.detect_encoding(more)
                self._text_decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
            text = self._text_decoder.decode(more, final=not more)
        self.digest.update(more)
        done = self._chunk_at if self._at - self._chunk_at < MAX_VALUE_CHARACTERS else self._at
        self._lines_before += self._text.count("\n", 0, done)
        self._text = self._text[done:] + text
        self._at -= done
        self._chunk_at = 0
        self._bytes_read += len(more)
        self._ended = not more
        self._progress(self._file.tell())


def load(path: Path) -> dict[str, Any]:
    """A file that is one object."""
    with files.opened(path) as file:
        reader = JsonReader(file, str(path))
        if next(reader.chunks(), None) is not None or reader.has_entries:
            raise BadInput(f"{path}: expected a JSON object")
    return reader.fields
