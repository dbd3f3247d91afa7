"""Reads a JSON file, and a Chrome trace's entries a chunk at a time, in bounded memory.

A chunk that is strict JSON is decoded at once. Any other is walked value by value with the standard
library's decoder, which takes what real files have: NaN, a trailing comma, a missing bracket.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from ticktrace_importers import entries, files
from ticktrace_importers.entries import Entry
from ticktrace_importers.values import decoder
from ticktrace_schemas.errors import BadInput

MAX_VALUE_CHARACTERS = 128 << 20
_CHUNK, _MARGIN, _CUTS_TRIED = 1 << 19, 64, 3  # A chunk's events mostly fit in one record.
_SPACE, _SPACE_OR_COMMA = re.compile(r"[ \t\r\n]*"), re.compile(r"[ \t\r\n,]*")
_FIRST_KEY, _LINE_END = re.compile(r'\{\s*"\w*"'), re.compile(r"(?<=\})\s*\n\s*(?=\{)")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*[}\]])', re.DOTALL)


class JsonReader:
    def __init__(
        self, file: BufferedReader, name: str, progress: Callable[[int], None] = lambda at: None
    ) -> None:
        """`progress` is told how far into the file, as it is on disk, reading has come."""
        self.fields: dict[str, Any] = {}  # All but the entries. Whole only after the last chunk.
        self.has_entries = False
        self.digest = hashlib.sha256()
        self._name, self._progress, self._file = name, progress, file
        self._content = files.content(file)
        self._encoding = ""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._chunk_at = "", 0, 0
        self._bytes_read, self._lines_before, self._ended = 0, 0, False

    def chunks(self) -> Iterator[list[Entry]]:
        """Of `traceEvents`, of a bare array, or of JSON Lines."""
        first = self._peek(_SPACE)
        if first == "[":
            yield from self._array(may_be_unclosed=True)
        elif first == "{":
            yield from self._object()
        else:
            raise self._error(f"starts with {first!r}, expected {{ or [" if first else "is empty")
        if self._peek(_SPACE_OR_COMMA):
            raise self._error("more text follows the end of the JSON")

    def error_at(self, entry: int, cause: str) -> BadInput:
        """At this entry of the chunk that was given last."""
        self._at = self._chunk_at
        for _ in range(entry):
            self._value()
            self._peek(_SPACE_OR_COMMA)
        return self._error(cause)

    def _error(self, cause: str, at: int | None = None) -> BadInput:
        at = self._at if at is None else at
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        after = len(self._text[at:].encode(self._encoding, "replace"))
        byte = self._bytes_read - after + len("".encode(self._encoding))
        return BadInput(f"{self._name}: line {line}, byte {byte}: {cause}")

    def _object(self) -> Iterator[list[Entry]]:
        self._chunk_at, self._at = self._at, self._at + 1
        while self._expect(_SPACE_OR_COMMA, '"}') == '"':
            key = self._value()
            self._expect(_SPACE, ":")
            self._at += 1
            if self._peek(_SPACE) == "[" and key == "traceEvents":
                yield from self._array(may_be_unclosed=False)
            else:
                self.fields[key] = self._value()
        self._at += 1
        if not self.has_entries and "ph" in self.fields:  # JSON Lines: that was the first entry.
            self.fields, self._at, self.has_entries = {}, self._chunk_at, True
            while self._peek(_SPACE_OR_COMMA):
                yield self._chunk(in_lines=True)

    def _array(self, may_be_unclosed: bool) -> Iterator[list[Entry]]:
        self._at, self.has_entries = self._at + 1, True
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
            if found := entries.decode(_LINE_END.sub(",", text) if in_lines else text):
                self._at = cut
                return found
        found, length = [], len(self._text) - self._at
        while not found or (
            self._at - self._chunk_at < length and self._peek(_SPACE_OR_COMMA) not in ("", "]")
        ):
            try:
                found.append(entries.of(self._value()))
            except RecursionError:
                raise self._error("a value is too deep") from None
        return found

    def _cuts(self) -> Iterator[int]:
        """Late places where an entry seems to begin. A wrong guess leaves no valid JSON."""
        cut = len(self._text)
        if start := _FIRST_KEY.match(self._text, self._at):
            for _ in range(_CUTS_TRIED):
                if (cut := self._text.rfind(start[0], self._at + 1, cut)) < 0:
                    return
                yield cut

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

    def _value(self) -> Any:
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if self._blanks_last_commas(error.pos):
                    continue
                at_end = error.pos >= len(self._text) - _MARGIN or "Unterminated" in error.msg
                if self._ended or not at_end:
                    is_cut = at_end and not re.search(r"[}\]]", self._text[error.pos :])
                    cause = "the file is cut short" if is_cut else f"not JSON: {error.msg}"
                    raise self._error(cause, error.pos) from None
            except (RecursionError, ValueError, ArithmeticError) as error:
                raise self._error(f"a value is too deep or too large: {error}") from None
            else:
                if self._ended or end < len(self._text) - _MARGIN:  # A number might go on.
                    self._at = end
                    return value
            if len(self._text) - self._at > MAX_VALUE_CHARACTERS:
                raise self._error(f"one value is longer than {MAX_VALUE_CHARACTERS} characters")
            self._read_more()

    def _blanks_last_commas(self, at: int) -> bool:
        """If the decoder has stopped at one, all that are ahead become spaces."""
        if self._text[at : at + 1] not in ("}", "]", ","):
            return False
        ahead = self._text[self._at :]
        mended = _STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", ahead)
        self._text = self._text[: self._at] + mended
        return mended != ahead

    def _read_more(self) -> None:
        """The present chunk stays, so that an error can be found in it."""
        with files.reading(self._name, self._file):
            more = self._content.read(max(_CHUNK, len(self._text) - self._at))
            if self._decoder is None:
                self._encoding = json.detect_encoding(more)
                self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
            text = self._decoder.decode(more, final=not more)
        self.digest.update(more)
        done = self._chunk_at if self._at - self._chunk_at < MAX_VALUE_CHARACTERS else self._at
        self._lines_before += self._text.count("\n", 0, done)
        self._text, self._at, self._chunk_at = self._text[done:] + text, self._at - done, 0
        self._bytes_read, self._ended = self._bytes_read + len(more), not more
        self._progress(self._file.tell())


def load(path: Path) -> dict[str, Any]:
    """A file that is one object."""
    with files.opened(path) as file:
        reader = JsonReader(file, str(path))
        if next(reader.chunks(), None) is not None or reader.has_entries:
            raise BadInput(f"{path}: expected a JSON object")
    return reader.fields
