"""The library's only output. `warnings` will not do: a filter can turn those into exceptions."""

from __future__ import annotations

import sys

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import as_name

_MOST_WARNINGS = 50
_said: set[str] = set()


def fault(what: str, error: Exception) -> None:
    """Reports an error that was caught on the job's behalf, or raises it if it is the job's own."""
    raise_if_from_handler(error)
    cause = as_name(error).partition("\n")[0]
    warn_once(what, f"{what}: {type(error).__name__}: {cause}")


def warn_once(topic: str, message: str) -> None:
    if topic in _said or len(_said) >= _MOST_WARNINGS:
        return
    _said.add(topic)
    try:
        sys.stderr.write(f"ticktrace: {message}\n")
    except Exception as error:
        raise_if_from_handler(error)
