"""What `_native` has to watch a process, as far as Python can. `_native.pyi` describes it.

It sees no signal, and no stack while a thread holds the GIL.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to load
import os
import time
from _thread import get_native_id, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

__all__ = ["await_shipper_at_end", "stop_watching", "watch_exit", "watch_signal", "watch_stalls"]

_SAMPLE_SECONDS = 3

_samplers: dict[int, Callable[[], None]] = {}  # by the id of a process that has the thread


def watch_signal(number: int, is_handled_too: bool) -> None:
    """Do nothing: a handler in Python would wait for the main thread, which may be stuck."""


def await_shipper_at_end(lock_path: bytes) -> None:
    """Do nothing: no code in Python runs as late as that."""


def watch_exit() -> None:
    """Do nothing: only the calls of `sys.exit` and `os._exit` are seen."""


def watch_stalls(take_sample: Callable[[], None]) -> None:
    """Call `take_sample` on another thread every 3 s, whether or not the step stays the same."""
    has_thread = os.getpid() in _samplers
    _samplers[os.getpid()] = take_sample
    if not has_thread:
        start_new_thread(_take_samples, (get_native_id(),))


def stop_watching() -> None:
    """Take no more samples."""
    _samplers.clear()


def _take_samples(starting_thread: int) -> None:
    if get_native_id() == starting_thread:  # gevent has made a greenlet of it.
        return
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    while True:
        time.sleep(_SAMPLE_SECONDS)
        take_sample = _samplers.get(os.getpid())
        if not take_sample:
            return
        take_sample()
