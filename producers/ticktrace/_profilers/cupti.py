"""Detaches CUPTI after a capture. Left attached, it slows every later kernel launch.

PyTorch's profiler tears CUPTI down as it stops if TEARDOWN_CUPTI is 1. It does so on a thread that
waits for the next CUDA call and then reads the variable again, so the value has to stay.
"""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_VARIABLE = "TEARDOWN_CUPTI"
_FINISHING_CALLS = 5
_FINISHING_PAUSE_SECONDS = 0.02

_is_ours = False  # The variable was set here, and not by the user or by PyTorch.


@contextmanager
def detaching(torch: Any, may_detach: bool) -> Iterator[None]:
    """Have a profiler that stops inside this block detach CUPTI, if that is safe.

    A value of the variable that someone else has set decides instead.
    """
    global _is_ours
    unset_teardown()
    if may_detach and _VARIABLE not in os.environ and not _uses_cuda_graphs(torch):
        os.environ[_VARIABLE] = "1"
        _is_ours = True
    yield
    # The job may exit, or start a profiler, before it would make a CUDA call of its own.
    if _is_ours:
        for _ in range(_FINISHING_CALLS):
            time.sleep(_FINISHING_PAUSE_SECONDS)
            torch.cuda.current_stream().query()


def unset_teardown() -> None:
    """Take back the value that was set here, which may not suit the next profiler."""
    global _is_ours
    if _is_ours and os.environ.get(_VARIABLE) == "1":
        del os.environ[_VARIABLE]
    _is_ours = False


def _uses_cuda_graphs(torch: Any) -> bool:
    """Whether the job has CUDA graphs, with which CUPTI can crash when it is attached again."""
    inductor = sys.modules.get("torch._inductor.config")
    if inductor and inductor.triton.cudagraphs:
        return True
    graph_types = [torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()]
    return any(type(referrer) in graph_types for referrer in gc.get_referrers(*graph_types))
