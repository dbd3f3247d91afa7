"""Reads files that hold secrets. No error quotes what is in one."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

_MAX_FILE_BYTES = 4 << 20


def read_secret(path: str) -> str:
    """Returns the one line of a file that is not blank. Raises BadInput otherwise."""
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if len(lines) != 1:
        raise BadInput(f"{path}: expected a secret on one line, and it has {len(lines)}")
    return lines[0]


def read_text(path: str) -> str:
    """Returns a file's text, however it was saved. Raises BadInput if it cannot."""
    with errors_as_bad_input(path, "it is not text in UTF-8 or UTF-16"), open(path, "rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise BadInput(f"{path}: it has over {_MAX_FILE_BYTES} bytes")
        return encoding.decode(content)


@contextmanager
def errors_as_bad_input(path: str, cause: str) -> Iterator[None]:
    """Raises BadInput with `cause` for wrong content, and with the system's reason for the rest.

    The original error is dropped, because a decoding error quotes the content.
    """
    try:
        yield
    except (ValueError, ssl.SSLError):
        raise BadInput(f"{path}: {cause}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
