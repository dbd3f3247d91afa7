"""Writes a file so that it appears whole, or an older one stays."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ticktrace_schemas.access import Access


@contextmanager
def writing(path: Path, access: Access | None = None) -> Iterator[BinaryIO]:
    """Gives a file that becomes `path` if the block ends well. `access` overrides the umask."""
    temporary = path.with_name(f".{os.getpid()}.ticktrace")
    try:
        if access:
            access.make_folder(path.parent)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(access.open(temporary) if access else temporary, "wb") as file:
            file.truncate()
            yield file
        temporary.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if temporary.exists():
            temporary.unlink()
