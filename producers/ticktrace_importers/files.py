"""Opens a user's file, gzipped or not, and names it in every error."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    """Opens a regular file for reading its bytes as they are on disk. Raises BadInput."""
    try:
        if not path.is_file() and path.exists():
            raise BadInput(f"{path}: expected a regular file")
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    with file:
        yield file


def decompressed(file: BufferedReader) -> BufferedIOBase:
    """Returns a reader that gunzips the file, or the file itself if it is not gzipped."""
    if file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    return file


@contextmanager
def read_errors(name: object, file: BufferedReader) -> Iterator[None]:
    """Turns a failure to read, gunzip or decode into a BadInput with the name and the offset."""
    try:
        yield
    except (EOFError, zlib.error, OSError, UnicodeError) as error:
        raise BadInput(f"{name}: byte {file.tell()}: {error}") from None


def read_head(path: Path, size: int) -> bytes:
    """Reads the first `size` bytes of a file, after gunzipping."""
    with open_file(path) as file, read_errors(path, file):
        return decompressed(file).read(size)


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a whole file as text. Raises BadInput if it has over `max_bytes` after gunzipping."""
    data = read_head(path, max_bytes + 1)
    if len(data) > max_bytes:
        raise BadInput(f"{path}: it has over {max_bytes:,} bytes")
    return encoding.decode(data, errors="replace")
