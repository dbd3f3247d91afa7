"""Garbage collections, as spans. The collector can interrupt a write to the ring, so its callback
only takes notes, and a step or a phase records them as it ends."""

from __future__ import annotations

import gc
import os
from _collections import deque  # type: ignore[import-not-found]  # `collections` is slow to load

from ticktrace._writer import backend, span

_notes = deque(maxlen=1024)
_is_decided = False


def watch() -> None:
    global _is_decided
    if not _is_decided:
        _is_decided = True
        if not {"gc", "all"} & hooks_off():
            from functools import partial

            gc.callbacks.append(partial(backend.time_collection, _notes.append))


def hooks_off() -> set[str]:
    return set(os.environ.get("TICKTRACE_HOOKS_OFF", "").replace(",", " ").split())


def record(step: int, since: int) -> None:
    """Those that began before the tick `since` belong to no step."""
    while _notes:
        try:
            start, end, info = _notes.popleft()
        except IndexError:  # Another thread has taken it.
            return
        timed = span("gc", "gc", generation=info["generation"], collected=info["collected"])
        timed._record(start, end, step if start >= since else -1)


def forget() -> None:
    _notes.clear()


os.register_at_fork(after_in_child=forget)
