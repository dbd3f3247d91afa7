"""Reads a JSON file, and a Chrome trace's entries a chunk at a time, in bounded memory.

A chunk that is strict JSON is decoded at once. Any other is walked value by value with the loose
decoder, which takes what real files have: `inf`, a trailing comma, a name that is not escaped.
"""

import codecs
import hashlib
import re
from collections.abc import Callable, Container, Iterator
from decimal import Decimal
from io import BufferedReader
from pathlib import Path
from typing import Any

from ticktrace._shared import loose_json
from ticktrace_importers import entries, files
from ticktrace_importers.entries import ChromeEntry
from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

MAX_VALUE_CHARACTERS = 128 << 20
_CHUNK_BYTES = 1 << 19  # A chunk's events mostly fit in one record.
_MAX_CUTS_TRIED = 3
_CUT_SEARCH_CHARACTERS = 1 << 14
_MAX_TOKEN_CHARACTERS = 64
_SPACE = re.compile(r"[ \t\r\n]*")
_SPACE_OR_COMMA = re.compile(r"[ \t\r\n,]*")
_FIRST_KEY = re.compile(r'\{\s*"\w*"')
_COMMA_BETWEEN_OBJECTS = re.compile(r"\}\s*,\s*(?=\{)")
_NEWLINE_BETWEEN_OBJECTS = re.compile(r"(?<=\})\s*\n\s*(?=\{)")
_CLOSERS = {"{": "}", "[": "]"}
_decoder = loose_json.Decoder(parse_float=Decimal)  # Decimal keeps timestamps out of floats.


class JsonReader:
    """Reads one JSON file, once: its entries through `chunks`, and the rest into `fields`.

    `name` stands for the file in errors. `progress` is called with how many of its bytes on disk
    have been read. `wanted_keys` has the top-level keys to keep, in lower case; None keeps all.
    """

    def __init__(
        self,
        file: BufferedReader,
        name: str,
        progress: Callable[[int], None] = lambda position: None,
        wanted_keys: Container[str] | None = None,
    ) -> None:
        self.fields: dict[str, Any] = {}  # It is complete only after the last chunk.
        self.has_entries = False  # whether the file has a list of entries, even an empty one
        self.digest = hashlib.sha256()  # of the content so far, after gunzipping
        self._name = name
        self._progress = progress
        self._wanted_keys = wanted_keys

        self._file = file
        self._content = files.decompressed(file)
        self._encoding = ""
        self._text_decoder: codecs.IncrementalDecoder | None = None
        self._bytes_read = 0
        self._is_fully_read = False

        self._text = ""  # the part of the file that is in memory
        self._cursor = 0  # the next character of `_text` to parse
        self._chunk_start = 0  # `_text` is kept from here on, so that an error can be located
        self._lines_before_text = 0

        self._mended_count = 0
        self._first_mended_location = ""

    def chunks(self) -> Iterator[list[ChromeEntry]]:
        """Yields the entries of `traceEvents`, of a bare array, or of JSON Lines.

        Raises BadInput, with the line and the byte of the fault.
        """
        first = self._peek(_SPACE)
        try:
            if first == "[":
                yield from self._read_array(may_be_unclosed=True)
            elif first == "{":
                yield from self._read_object()
            elif first:
                raise self._error(f"starts with {first!r}, expected {{ or [")
            else:
                raise self._error("is empty")
        except RecursionError:
            raise self._error("a value is too deep") from None
        if self._peek(_SPACE_OR_COMMA):
            raise self._error("more text follows the end of the JSON")

    @property
    def warning(self) -> str:
        """A message about the strings that had to be mended, or "" if there were none."""
        if not self._mended_count:
            return ""
        count = "1 string" if self._mended_count == 1 else f"{self._mended_count:,} strings"
        return (
            f"mended {count} with unescaped quotes, backslashes or control characters, or bytes"
            f" that are not text; the first is at {self._first_mended_location}"
        )

    def error_at(self, entry_index: int, cause: str) -> BadInput:
        """Makes an error that says where in the file an entry of the latest chunk is."""
        self._cursor = self._chunk_start
        for _ in range(entry_index):
            self._read_value("]")
            self._peek(_SPACE_OR_COMMA)
        return self._error(cause)

    def _error(self, cause: str, position: int | None = None) -> BadInput:
        location = self._location(self._cursor if position is None else position)
        return BadInput(f"{self._name}: {location}: {cause}")

    def _location(self, position: int) -> str:
        """Describes a position in `_text` by its line and byte in the file."""
        line = self._lines_before_text + self._text.count("\n", 0, position) + 1
        bom_bytes = len("".encode(self._encoding))
        bytes_after = len(self._text[position:].encode(self._encoding, "replace")) - bom_bytes
        return f"line {line}, byte {self._bytes_read - bytes_after}"

    def _read_object(self) -> Iterator[list[ChromeEntry]]:
        """Reads the top-level object, which may turn out to be the first entry of JSON Lines."""
        self._chunk_start = self._cursor
        self._cursor += 1
        while self._expect(_SPACE_OR_COMMA, '"}') == '"':
            key = self._read_key()
            if key == "traceEvents" and self._peek(_SPACE) == "[":
                yield from self._read_array(may_be_unclosed=False)
            elif self._is_wanted(key):
                self.fields[key] = self._read_value("}")
            else:
                self._skip_value("}")
        self._cursor += 1

        is_json_lines = not self.has_entries and "ph" in self.fields
        if is_json_lines:
            first_entry = entries.from_value(self.fields)
            self.fields = {}
            self.has_entries = True
            yield [first_entry]
            while self._peek(_SPACE_OR_COMMA):
                yield self._read_chunk(is_json_lines=True)

    def _is_wanted(self, key: str) -> bool:
        if self._wanted_keys is None:
            return True
        return key.lower() in self._wanted_keys or key in entries.FIELDS

    def _read_array(self, may_be_unclosed: bool) -> Iterator[list[ChromeEntry]]:
        self._cursor += 1
        self.has_entries = True
        while (next_character := self._peek(_SPACE_OR_COMMA)) != "]":
            if not next_character and may_be_unclosed:
                return
            yield self._read_chunk(is_json_lines=False)
        self._cursor += 1

    def _read_chunk(self, is_json_lines: bool) -> list[ChromeEntry]:
        """Reads at least one entry, and usually about as many as `_CHUNK_BYTES` hold."""
        self._chunk_start = self._cursor
        if len(self._text) - self._cursor < _CHUNK_BYTES // 2 and not self._is_fully_read:
            self._read_more()
        return self._read_strict_chunk(is_json_lines) or self._read_loose_chunk()

    def _read_strict_chunk(self, is_json_lines: bool) -> list[ChromeEntry] | None:
        """Decodes many entries at once. Returns None if they need the loose decoder."""
        for cut in self._likely_entry_starts():
            text = self._text[self._cursor : cut].rstrip(" \t\r\n,")
            if loose_json.has_disguised_path(text):
                return None
            if is_json_lines:
                text = _NEWLINE_BETWEEN_OBJECTS.sub(",", text)
            chunk = entries.decode(text)
            if chunk:
                self._cursor = cut
                return chunk
        return None

    def _read_loose_chunk(self) -> list[ChromeEntry]:
        """Decodes, one at a time, the entries that begin in the text which is in memory."""
        length = len(self._text) - self._cursor
        chunk = [entries.from_value(self._read_value("]"))]
        while self._cursor - self._chunk_start < length:
            if self._peek(_SPACE_OR_COMMA) in ("", "]"):
                break
            chunk.append(entries.from_value(self._read_value("]")))
        return chunk

    def _likely_entry_starts(self) -> Iterator[int]:
        """Yields positions near the end of `_text` where an entry seems to begin.

        A wrong guess does no harm, since the text before it is then not valid JSON.
        """
        first_key = _FIRST_KEY.match(self._text, self._cursor)
        if first_key:
            position = len(self._text)
            for _ in range(_MAX_CUTS_TRIED):
                position = self._text.rfind(first_key[0], self._cursor + 1, position)
                if position < 0:
                    break
                yield position
        # Entries need not all begin with the same key: Ascend's do not.
        search_start = max(self._cursor, len(self._text) - _CUT_SEARCH_CHARACTERS)
        commas = list(_COMMA_BETWEEN_OBJECTS.finditer(self._text, search_start))
        for comma in reversed(commas[-_MAX_CUTS_TRIED:]):
            yield comma.end()

    def _skip_value(self, closer: str) -> None:
        """Checks the next value and goes past it. A large one is never held whole."""
        inner_closer = _CLOSERS.get(self._peek(_SPACE))
        if not inner_closer:
            self._read_value(closer)
            return
        small_value = _decoder.decode_small(self._text, self._cursor)
        if small_value:
            self._cursor = small_value.end
            return
        self._cursor += 1
        while self._peek(_SPACE_OR_COMMA) != inner_closer:
            self._chunk_start = self._cursor
            if inner_closer == "}":
                self._read_key()
            self._skip_value(inner_closer)
        self._cursor += 1

    def _expect(self, skipped: re.Pattern[str], allowed: str) -> str:
        """Peeks at the next character, and raises unless it is one of `allowed`."""
        character = self._peek(skipped)
        if not character:
            raise self._error("the file is cut short")
        if character not in allowed:
            raise self._error(f"found {character!r}, expected {' or '.join(allowed)}")
        return character

    def _peek(self, skipped: re.Pattern[str]) -> str:
        """Moves past what `skipped` matches, and returns the next character, or "" at the end."""
        while True:
            self._cursor = skipped.match(self._text, self._cursor).end()  # type: ignore[union-attr]
            if self._cursor < len(self._text) or self._is_fully_read:
                return self._text[self._cursor : self._cursor + 1]
            self._read_more()

    def _read_key(self) -> str:
        """Reads an object's next key, and the colon after it."""
        key: str = self._read_with(_decoder.decode_key)
        self._expect(_SPACE, ":")
        self._cursor += 1
        return key

    def _read_value(self, closer: str) -> Any:
        """Reads the next value of the object or array that `closer` will close."""
        return self._read_with(lambda text, position: _decoder.decode(text, position, closer))

    def _read_with(self, decode: Callable[[str, int], loose_json.Decoded]) -> Any:
        """Applies `decode` at the cursor, reading on until more text cannot change the result."""
        while True:
            try:
                decoded = decode(self._text, self._cursor)
            except loose_json.UnterminatedString as error:
                if self._is_fully_read:
                    raise self._error("the file is cut short", error.position) from None
            except loose_json.NotJson as error:
                if self._has_lookahead(error.position):
                    raise self._syntax_error(error) from None
            except (ValueError, ArithmeticError) as error:
                raise self._error(f"a value is too large: {error}") from None
            else:
                if self._has_lookahead(decoded.end):
                    break
            if len(self._text) - self._cursor > MAX_VALUE_CHARACTERS:
                raise self._error(f"one value is longer than {MAX_VALUE_CHARACTERS} characters")
            self._read_more()
        if decoded.mended and not self._mended_count:
            self._first_mended_location = self._location(decoded.mended[0])
        self._mended_count += len(decoded.mended)
        self._cursor = decoded.end
        return decoded.value

    def _has_lookahead(self, position: int) -> bool:
        """Whether all the text is in memory that the loose decoder may look at from here."""
        return self._is_fully_read or position < len(self._text) - loose_json.LOOKAHEAD_CHARACTERS

    def _syntax_error(self, error: loose_json.NotJson) -> BadInput:
        rest = self._text[error.position :]
        if len(rest) <= _MAX_TOKEN_CHARACTERS and "}" not in rest and "]" not in rest:
            return self._error("the file is cut short", error.position)
        return self._error(f"not JSON: {error.cause}", error.position)

    def _read_more(self) -> None:
        """Appends more of the file to `_text`, and drops what comes before the current chunk."""
        with files.read_errors(self._name, self._file):
            # Doubling the unparsed text keeps the retries of a huge value linear in its size.
            data = self._content.read(max(_CHUNK_BYTES, len(self._text) - self._cursor))
            if self._text_decoder is None:
                self._encoding = encoding.detect(data)
                self._text_decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
            new_text = self._text_decoder.decode(data, final=not data)
        self.digest.update(data)
        self._bytes_read += len(data)
        self._is_fully_read = not data

        can_keep_chunk = self._cursor - self._chunk_start < MAX_VALUE_CHARACTERS
        dropped = self._chunk_start if can_keep_chunk else self._cursor
        self._lines_before_text += self._text.count("\n", 0, dropped)
        self._text = self._text[dropped:] + new_text
        self._cursor -= dropped
        self._chunk_start = 0
        self._progress(self._file.tell())


def load(path: Path) -> dict[str, Any]:
    """Reads a whole file that has to be one JSON object, and not a trace. Raises BadInput."""
    with files.open_file(path) as file:
        reader = JsonReader(file, str(path))
        if next(reader.chunks(), None) is not None or reader.has_entries:
            raise BadInput(f"{path}: expected a JSON object")
    return reader.fields
