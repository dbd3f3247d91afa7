"""What holds a job up beside its phases, in any framework: checkpoints and garbage collection."""

from __future__ import annotations

import gc
import io
import os
from collections import deque
from functools import partial
from typing import Any

from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import End, Hook

# The collector can interrupt a write to the ring, so its callback only takes notes.
_collections: deque[tuple[int, int, dict[str, int]]] = deque(maxlen=1024)
_on_collection = partial(backend.time_collection, _collections.append)
_saving = False


def watch_collector(hook: Hook, module: Any) -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def record_collections(step: int, since: int) -> None:
    """Those that began before the tick `since` belong to no step."""
    while _collections:
        start, end, info = _collections.popleft()
        timed = span("gc", "gc", generation=info["generation"], collected=info["collected"])
        timed._record(start, end, step if start >= since else -1)


def forget_collections() -> None:
    _collections.clear()


def begin_checkpoint(*args: Any, **kwargs: Any) -> End | None:
    """PyTorch also calls `save` to pickle a tensor into memory, which is no checkpoint."""
    global _saving
    given = (*args[1:2], *kwargs.values())
    if _saving or any(isinstance(value, io.BytesIO) for value in given):
        return None
    paths = [os.fspath(value) for value in given if isinstance(value, (str, os.PathLike))]
    timed = span("checkpoint", "checkpoint", path=paths[0] if paths else None).__enter__()
    _saving = True

    def end(result: object) -> None:
        global _saving
        _saving = False
        timed.__exit__()

    return end
