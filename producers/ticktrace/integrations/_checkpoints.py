"""Checkpoint saves, in any framework."""

from __future__ import annotations

import io
import os
from typing import Any

from ticktrace._writer import span
from ticktrace.integrations._hooks import End, if_cut_short

_saving = False


def begin(*args: Any, **kwargs: Any) -> End | None:
    """PyTorch also calls `save` to pickle a tensor into memory, which is no checkpoint."""
    global _saving
    given = (*args[1:2], *kwargs.values())
    if _saving or any(isinstance(value, io.BytesIO) for value in given):
        return None
    paths = [os.fspath(value) for value in given if isinstance(value, (str, os.PathLike))]
    timed = span("checkpoint", "checkpoint", path=paths[0] if paths else None)

    def end(result: object = None) -> None:
        global _saving
        _saving = False
        timed.__exit__()

    if_cut_short(end)
    timed.__enter__()
    _saving = True
    return end
