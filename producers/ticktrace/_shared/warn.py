"""Warnings on standard error, which are the library's only output.

The `warnings` module will not do: a filter can turn its warnings into exceptions.
"""

from __future__ import annotations

import os
import sys

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import as_name

_MAX_WARNINGS = 50
_warned_topics: set[str] = set()


def report_fault(consequence: str, error: Exception) -> None:
    """Warn once of an error that was caught on the job's behalf.

    An error that comes from one of the job's signal handlers is raised again instead.
    """
    raise_if_from_handler(error)
    cause = as_name(error).partition("\n")[0]
    warn_once(consequence, f"{consequence}: {type(error).__name__}: {cause}")


def warn_once(topic: str, message: str) -> None:
    """Print `message`, unless this process has warned of `topic` or of too much already."""
    if topic in _warned_topics or len(_warned_topics) >= _MAX_WARNINGS:
        return
    _warned_topics.add(topic)
    line = f"ticktrace: {message}\n"
    try:
        if sys.stderr is not sys.__stderr__:
            sys.stderr.write(line)
        elif sys.stderr:
            # Text that cannot be written would stay in its buffer, and make the job exit with 120.
            os.write(sys.stderr.fileno(), line.encode(errors="backslashreplace"))
    except Exception as error:
        raise_if_from_handler(error)
