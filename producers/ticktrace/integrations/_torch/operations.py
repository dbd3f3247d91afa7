"""A collective from its launch until it is done, and the time for which it blocks the job.

A synchronous one blocks from its launch to its end. An asynchronous one runs beside the job, which
blocks only in its own wait for it: `Work.wait`, `Future.wait`, `wait_tensor`, or the end of a
backward pass.
"""

from __future__ import annotations

import atexit
import time
import weakref
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Callable, Protocol

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._writer import backend
from ticktrace.integrations._groups import Group, wait_span
from ticktrace.integrations._hooks import AfterCall, undo_if_interrupted
from ticktrace.integrations._torch import nccl
from ticktrace.integrations._torch.cuda_graphs import capturing

if TYPE_CHECKING:
    from ticktrace._native import Span

_MAX_SHARED_CLAIMS = 512
_MAX_EXIT_POLLS = 50
_EXIT_POLL_SECONDS = 0.02


class Operation(Protocol):
    """A collective that has been launched. Each method may be called again."""

    is_async: bool
    # Native code for when the job lets go of it without a wait. Python code would swallow a signal
    # handler's exception there.
    on_dropped: Callable[[Any], object]

    def end_launch(self, work: Any) -> None:
        """Note that the call which launches it has returned this Work, or None."""

    def begin_wait(self) -> None:
        """Note that the job begins to block on it."""

    def cancel_wait(self) -> None:
        """Take back `begin_wait`."""

    def end(self) -> None:
        """End it, and any wait for it."""


class Claim:
    """Lives for as long as the job holds anything by which it could wait for an operation."""

    __slots__ = ("__weakref__", "_reference", "is_settled", "operation")

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.is_settled = False  # The job has waited.
        self._reference = weakref.ref(self, operation.on_dropped)


# By the id of what the job waits on: its claims, and the weak reference that notes its going.
_awaited: dict[int, tuple[list[Claim], object]] = {}
_new_keys: set[int] = set()  # those that were added in this step
_old_keys: set[int] = set()  # and in the step before
_pending_callbacks: set[object] = set()  # weak references to those that a future still holds


class _HostOperation:
    """An operation that the host's clock times. Its span is open already."""

    def __init__(self, collective_span: Span, is_async: bool, has_future: bool) -> None:
        self.is_async = is_async
        self.on_dropped: Callable[[Any], object] = collective_span.__exit__
        self._span = collective_span
        self._has_future = has_future
        self._wait_span: Span | None = None

    def end_launch(self, work: Any) -> None:
        if self._has_future and work is not None and end_with_future(work, self._span):
            self.on_dropped = bool  # The future ends the span, whenever the job lets go.

    def begin_wait(self) -> None:
        if self.is_async and not self._wait_span:
            self._wait_span = wait_span(self._span)
            self._wait_span.__enter__()

    def cancel_wait(self) -> None:
        if self._wait_span:
            self._wait_span._cancel()
            self._wait_span = None

    def end(self) -> None:
        self._span.__exit__()
        if self._wait_span:
            self._wait_span.__exit__()


def launch(
    name: str, group: Group, has_nccl: bool, tensors: Any, is_async: bool, is_mixed: bool = False
) -> Operation | None:
    """Begin to record a collective, unless it is not to be.

    `tensors` are this rank's part. If it `is_mixed`, they need not have one dtype.
    """
    seq = None if has_nccl and capturing else group.next_seq()
    if seq is None:
        return None
    size_bytes, tensor = _measure(tensors)
    is_nccl = has_nccl and (tensor is None or tensor.is_cuda)
    dtype = b"" if tensor is None or is_mixed else dtype_argument(tensor.dtype, tensor.is_sparse)
    if is_nccl and tensor is not None:
        on_device = nccl.launch(tensor.device, name, group, seq, size_bytes, dtype, is_async)
        if on_device:
            return on_device
    # Gloo's send has no future. NCCL's is done at the launch, and to use it holds back memory.
    has_future = is_async and not is_nccl and name not in ("send", "recv")
    collective_span = group.numbered_span(name, seq, size_bytes, is_async, dtype)
    # A signal that comes during a long wait has its handler run just as the call returns.
    undo_if_interrupted(collective_span.__exit__)
    if is_async:
        collective_span._range()
    else:
        collective_span.__enter__()
    return _HostOperation(collective_span, is_async, has_future)


def take_from_fast_path(work: Any) -> Operation | None:
    """Return a Work's asynchronous operation if C has launched it. C then forgets it."""
    collective_span = backend.take_collective(work)
    if collective_span is None:
        return None
    undo_if_interrupted(collective_span.__exit__)
    return _HostOperation(collective_span, is_async=True, has_future=True)


def follow(handle: object, operation: Operation) -> Claim:
    """End an operation after the job's wait on `handle`, or when the job lets go of that."""
    claim = Claim(operation)
    _claims_of(handle).append(claim)
    return claim


def share(handles: list[object], new_handle: object) -> None:
    """Let the job wait on a new handle too, for the operations that these are followed by."""
    entries = [_awaited.get(id(handle), ([], None)) for handle in handles]
    # A job may join futures without end, and one of them by many ways.
    unsettled = {claim: None for claims, _ in entries for claim in claims if not claim.is_settled}
    if unsettled:
        _claims_of(new_handle).extend(list(unsettled)[-_MAX_SHARED_CLAIMS:])


def _claims_of(handle: object) -> list[Claim]:
    key = id(handle)
    _new_keys.add(key)
    if key not in _awaited:
        _awaited[key] = ([], weakref.ref(handle, partial(_awaited.pop, key)))
    claims, _ = _awaited[key]
    return claims


def begin_wait(handle: object, /, *args: Any, **kwargs: Any) -> AfterCall | None:
    """Begin the job's wait on a handle, if any operation is followed by that."""
    key = id(handle)
    if key not in _awaited:
        return None
    claims, _ = _awaited[key]

    def end_wait(result: object = None) -> None:
        for claim in claims:
            claim.operation.end()
            claim.is_settled = True
        _awaited.pop(key, None)

    undo_if_interrupted(end_wait)
    for claim in claims:
        claim.operation.begin_wait()
    return end_wait


def expire() -> None:
    """As a step begins, let go of what has outlasted a whole one. A wait for it is still seen.

    PyTorch keeps the result of a functional collective for good if the job never uses it.
    """
    global _old_keys, _new_keys
    backend.expire_collectives()
    if not (_old_keys or _new_keys):
        return
    for key in _old_keys - _new_keys:
        claims, _ = _awaited.get(key, ([], None))
        for claim in claims:
            claim.operation.on_dropped(None)
    _old_keys = _new_keys
    _new_keys = set()


def end_with_future(work: Any, collective_span: Span) -> bool:
    """Have a Work's future end its span, and return whether it has one."""
    try:
        future = work.get_future()
    except RuntimeError as error:  # Not every back end has futures.
        raise_if_from_handler(error)
        return False
    # The callback has no Python frame, which is slow to set up on a thread of the back end's.
    callback = partial(collective_span.__exit__)
    _pending_callbacks.add(weakref.ref(callback, _pending_callbacks.discard))
    future.add_done_callback(callback)
    return True


@atexit.register
def _let_back_end_finish() -> None:
    """Wait briefly at exit: a back end's thread that takes the GIL aborts a Python that shuts down.

    It takes it for our callbacks, and to free the tensors of a collective that has just ended.
    """
    for _ in range(_MAX_EXIT_POLLS):
        was_idle = not _pending_callbacks
        time.sleep(_EXIT_POLL_SECONDS)
        if was_idle:
            return


@cache
def dtype_argument(dtype: object, is_sparse: bool) -> bytes:
    """Return a collective's argument `dtype`, as a member of a JSON object after its comma."""
    name = str(dtype).removeprefix("torch.")
    return f',"dtype":"{"sparse " if is_sparse else ""}{name}"'.encode()


def _measure(items: Any) -> tuple[int, Any]:
    """Return the bytes of the tensors among `items`, in lists or not, and one of those tensors."""
    size_bytes = 0
    tensor = None
    for item in items:
        if isinstance(item, (list, tuple)):
            inner_bytes, inner_tensor = _measure(item)
            size_bytes += inner_bytes
            if tensor is None:
                tensor = inner_tensor
        elif hasattr(item, "element_size"):
            values = item._values() if item.is_sparse else item
            size_bytes += values.numel() * values.element_size()
            tensor = item
    return size_bytes, tensor
