"""What the commands print beside their results: messages on standard error, and progress bars."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ticktrace_reports.text import printable


def unbuffer_standard_error() -> None:
    """Makes standard error drop what it cannot write, as `python -u` does.

    A buffer keeps such text. Python fails to flush it at exit, and changes the exit code to 120.
    """
    if sys.stderr:
        file = io.FileIO(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(
            file, sys.stderr.encoding, sys.stderr.errors, write_through=True
        )


def set_up_logging() -> None:
    """Sends the workers' log to standard error."""
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    # Each failure of the client reaches us as an exception, and is reported once from there.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def say(message: str) -> None:
    """Prints a message for the user on standard error."""
    with suppress(OSError):  # With a full disk or a closed pipe there is nobody to tell.
        print(f"ticktrace: {printable(message)}", file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    """Says each distinct warning."""
    for warning in dict.fromkeys(warnings):
        say(f"warning: {warning}")


def print_line(line: str) -> None:
    """Prints a line of a command's result on standard output, at once."""
    print(printable(line), flush=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal, and gives the function that takes what is done and the total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    terminal = Console(stderr=True, soft_wrap=True)  # A message above the bar stays one line.
    with Progress(*columns, console=terminal, transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
