"""The library's only output. `warnings` will not do: a filter can turn those into exceptions."""

from __future__ import annotations

import sys

_MOST_WARNINGS = 50
_said: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic in _said or len(_said) >= _MOST_WARNINGS:
        return
    _said.add(topic)
    try:  # noqa: SIM105 - contextlib is not worth its import time
        sys.stderr.write(f"ticktrace: {message}\n")
    except Exception:
        pass
