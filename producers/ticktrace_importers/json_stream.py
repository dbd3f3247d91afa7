"""Reads a Chrome trace one event at a time, in bounded memory.

The standard library's decoder parses each value. This module walks only the outer object and
array, where real files depart from JSON: a missing bracket, a trailing comma, one event to a line.
"""

import codecs
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator
from decimal import Decimal
from io import BufferedReader
from typing import Any

from ticktrace_schemas.errors import BadInput

MAX_VALUE_CHARACTERS = 128 << 20
_CHUNK, _MARGIN = 1 << 20, 64
_SPACE, _SPACE_OR_COMMA = re.compile(r"[ \t\r\n]*"), re.compile(r"[ \t\r\n,]*")
# Decimal keeps timestamps out of floats. NaN and Infinity become strings, which JSON can hold.
_decode = json.JSONDecoder(parse_float=Decimal, parse_constant=str, strict=False).raw_decode


class NotATrace(BadInput):
    """The file is JSON of some other kind."""


class TraceReader:
    def __init__(self, file: BufferedReader, name: str, progress: Callable[[int], None]) -> None:
        """`progress` is told how far into the file, as it is on disk, reading has come."""
        self.fields: dict[str, Any] = {}  # All but the events. Whole only after the last event.
        self.digest = hashlib.sha256()
        self._name, self._progress, self._file = name, progress, file
        self._content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        self._encoding = ""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._value_at = "", 0, 0
        self._bytes_read, self._lines_before, self._ended = 0, 0, False

    def events(self) -> Iterator[Any]:
        first = self._peek(_SPACE)
        if first == "[":
            yield from self._array(may_be_unclosed=True)
        elif first == "{":
            yield from self._object()
        else:
            raise self.error(f"starts with {first!r}, expected {{ or [" if first else "is empty")
        if self._peek(_SPACE_OR_COMMA):
            raise self.error("more text follows the end of the trace", self._at)

    def error(self, cause: str, at: int | None = None) -> BadInput:
        """An error at a position in the buffer; by default, at the value that was read last."""
        at = self._value_at if at is None else at
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        after = len(self._text[at:].encode(self._encoding, "replace")) - len(
            "".encode(self._encoding)
        )
        return BadInput(f"{self._name}: line {line}, byte {self._bytes_read - after}: {cause}")

    def _object(self) -> Iterator[Any]:
        self._at += 1
        found = False
        while self._expect(_SPACE_OR_COMMA, '"}') == '"':
            key = self._value()
            self._expect(_SPACE, ":")
            self._at += 1
            if self._peek(_SPACE) == "[" and key == "traceEvents":
                found = True
                yield from self._array(may_be_unclosed=False)
            else:
                self.fields[key] = self._value()
        self._at += 1
        if not found and "ph" in self.fields:  # JSON Lines: that object was the first event.
            event, self.fields = self.fields, {}
            yield event
            while self._peek(_SPACE_OR_COMMA):
                yield self._value()
        elif not found:
            raise NotATrace(f'{self._name}: not a Chrome trace: it has no "traceEvents" array')

    def _array(self, may_be_unclosed: bool) -> Iterator[Any]:
        self._at += 1
        while (first := self._peek(_SPACE_OR_COMMA)) != "]":
            if not first and may_be_unclosed:
                return
            yield self._value()
        self._at += 1

    def _expect(self, skipped: re.Pattern[str], allowed: str) -> str:
        first = self._peek(skipped)
        if not first:
            raise self.error("the file is cut short", self._at)
        if first not in allowed:
            raise self.error(f"found {first!r}, expected {' or '.join(allowed)}", self._at)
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
            self._value_at = self._at
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos >= len(self._text) - _MARGIN or "Unterminated" in error.msg
                if self._ended or not at_end:
                    cut = (
                        self._ended and at_end and not re.search(r"[}\]]", self._text[error.pos :])
                    )
                    cause = "the file is cut short" if cut else f"not JSON: {error.msg}"
                    raise self.error(cause, error.pos) from None
            except (RecursionError, ValueError, ArithmeticError) as error:
                raise self.error(f"a value is too deep or too large: {error}") from None
            else:
                if self._ended or end < len(self._text) - _MARGIN:  # A number might go on.
                    self._at = end
                    return value
            if len(self._text) - self._at > MAX_VALUE_CHARACTERS:
                raise self.error(f"one value is longer than {MAX_VALUE_CHARACTERS} characters")
            self._read_more()

    def _read_more(self) -> None:
        try:
            chunk = self._content.read(max(_CHUNK, len(self._text) - self._at))
            if self._decoder is None:
                self._encoding = json.detect_encoding(chunk)
                self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
            more = self._decoder.decode(chunk, final=not chunk)
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise BadInput(f"{self._name}: byte {self._file.tell()}: {error}") from None
        self.digest.update(chunk)
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at, self._value_at = self._text[self._at :] + more, 0, 0
        self._bytes_read, self._ended = self._bytes_read + len(chunk), not chunk
        self._progress(self._file.tell())
