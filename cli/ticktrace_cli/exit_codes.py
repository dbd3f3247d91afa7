"""The exit codes of every command: 0 done, 1 failed, 2 bad usage or input."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_transport.stats import WorkerStopped


@contextmanager
def exit_on_expected_errors() -> Iterator[None]:
    """Says an expected error of the block without a traceback, and exits with its code."""
    try:
        yield
    except (BadInput, RetryLater, WorkerStopped, OSError) as error:
        for note in getattr(error, "__notes__", ()):
            console.say(note)
        console.say(str(error))
        sys.exit(2 if isinstance(error, BadInput) else 1)
