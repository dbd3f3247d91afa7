"""Opens a user's file, gzipped or not, and names it in every error."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from ticktrace_schemas.errors import BadInput


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        if not path.is_file() and path.exists():
            raise BadInput(f"{path}: expected a regular file")
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    with file:
        yield file


def content(file: BufferedReader) -> BufferedIOBase:
    return gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


@contextmanager
def reading(name: object, file: BufferedReader) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, OSError, UnicodeError) as error:
        raise BadInput(f"{name}: byte {file.tell()}: {error}") from None


def head(path: Path, size: int) -> bytes:
    with opened(path) as file, reading(path, file):
        return content(file).read(size)


def as_text(data: bytes) -> str:
    """UTF-8 or UTF-16, with any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def text(path: Path, largest: int) -> str:
    if len(data := head(path, largest + 1)) > largest:
        raise BadInput(f"{path}: it has over {largest:,} bytes")
    return as_text(data)
