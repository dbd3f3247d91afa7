"""Garbage collections, as spans.

The collector can interrupt a write to the ring. So its callback only queues each collection, and
a step or a phase records the queue as it ends.
"""

from __future__ import annotations

import gc
import os
from _collections import deque  # type: ignore[import-not-found]  # `collections` is slow to load

from ticktrace._shared import layout
from ticktrace._writer import backend, span

pending = deque(maxlen=1024)  # of (start tick, end tick, the collector's `info`)
_is_set_up = False


def watch() -> None:
    """Begin to time collections, unless that is switched off. Calling it again does nothing."""
    global _is_set_up
    if _is_set_up:
        return
    _is_set_up = True
    if hooks_off().isdisjoint({"gc", "all"}):
        from functools import partial

        gc.callbacks.append(partial(backend.time_collection, pending.append))


def hooks_off() -> set[str]:
    """Return the names in TICKTRACE_HOOKS_OFF, unchecked."""
    return set(os.environ.get("TICKTRACE_HOOKS_OFF", "").replace(",", " ").split())


def record_pending(step: int, since_tick: int = 0) -> None:
    """Record the queued collections in `step`, or in no step if they began before `since_tick`."""
    while pending:
        try:
            start_tick, end_tick, info = pending.popleft()
        except IndexError:  # Another thread has taken it.
            return
        gc_span = span("gc", "gc", generation=info["generation"], collected=info["collected"])
        gc_span._record(start_tick, end_tick, step if start_tick >= since_tick else layout.NO_STEP)


def discard_pending() -> None:
    """Drop the queued collections, which belong to another stream."""
    pending.clear()


os.register_at_fork(after_in_child=discard_pending)
