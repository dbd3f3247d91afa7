"""The wait for a collective by its future, or by a future that was made from that one."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from ticktrace.integrations._hooks import RAISED, AfterCall, Hook
from ticktrace.integrations._loop import loop
from ticktrace.integrations._torch import operations


def hook_futures(hook: Hook, c10d: Any, take_from_fast_path: Callable[[Any], None]) -> None:
    """Let a future stand for the operations of its Work. No Work is kept alive for that."""

    def begin_get_future(work: Any) -> AfterCall | None:
        take_from_fast_path(work)
        return _begin_deriving([work])

    native = c10d.torch._C
    hook.patch(c10d.Work, "get_future", begin_get_future)
    hook.patch(native.Future, "then", lambda future, *args: _begin_deriving([future]))
    hook.patch(native, "_collect_all", _begin_deriving)  # `collect_all` and `wait_all` call it.
    hook.patch(native.Future, "wait", _begin_wait)
    hook.patch(native, "wait", _begin_wait)  # `torch.jit.wait` calls it.


def _begin_deriving(handles: Any) -> AfterCall | None:
    """Begin a call that makes a future from these, which are Works or futures."""
    is_list = isinstance(handles, (list, tuple))  # To read an iterator would use it up.
    return partial(_end_deriving, handles) if is_list else None


def _end_deriving(handles: list[Any], future: Any) -> None:
    if future is not RAISED:
        operations.share(handles, future)


def _begin_wait(future: Any = None, /, *args: Any, **kwargs: Any) -> AfterCall | None:
    # A callback that waits on one of the back end's threads, as PowerSGD's do, blocks no training.
    return operations.begin_wait(future) if loop.is_on_training_thread else None
