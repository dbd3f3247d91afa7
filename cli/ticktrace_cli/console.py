"""Output for people. Names from jobs and files are shown as text, never as markup or controls."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO, TextIO

from ticktrace_schemas.access import Access

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    # Each failure of the client reaches us as an exception, and is reported once from there.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def rfc3339(ns: int, precision: str = "seconds") -> str:
    moment = datetime(1970, 1, 1) + timedelta(microseconds=ns // 1000)
    return moment.isoformat(timespec=precision) + "Z"


def say(message: str) -> None:
    if (collected := _collected.get()) is None:
        with suppress(OSError):  # With a full disk or a closed pipe there is nobody to tell.
            print(f"ticktrace: {printable(message)}", file=sys.stderr, flush=True)
    else:
        collected.append(printable(message))


@contextmanager
def collecting() -> Iterator[list[str]]:
    """What this thread says goes into the list, for a page."""
    before = _collected.set(collected := list[str]())
    try:
        yield collected
    finally:
        _collected.reset(before)


def print_table(header: list[str], rows: list[list[str]], left: int, file: TextIO) -> None:
    """The first `left` columns are text and the rest numbers. Lines are never wrapped."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        parts = [
            c + p if n < left else p + c for n, (c, p) in enumerate(zip(row, pads, strict=True))
        ]
        print("  ".join(parts).rstrip(), file=file)


@contextmanager
def writing(path: Path, access: Access | None = None) -> Iterator[BinaryIO]:
    """The file appears whole, or an older one stays. Without `access` it follows the umask."""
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


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar that takes (done, total), shown only on a terminal."""
    if not sys.stderr.isatty() or _collected.get() is not None:
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
