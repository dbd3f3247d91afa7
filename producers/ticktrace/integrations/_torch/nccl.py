"""NCCL's collectives, timed on the device by events on the job's own streams.

A collective blocks the job for as long as it holds up the *compute stream*, on which the phases
run. One that is asynchronous, or that is launched on another stream as FSDP's are, does so only
where the compute stream waits for it. When it ends on NCCL's own stream cannot be learnt without
its future, so it lasts until the end of that wait.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from ticktrace._shared import layout
from ticktrace._writer import span
from ticktrace.integrations._groups import Group, wait_span
from ticktrace.integrations._hooks import AfterCall, Hook, undo_if_interrupted
from ticktrace.integrations._torch import cuda
from ticktrace.integrations._torch.cuda import DeviceInterval, DeviceTimer

last_enqueued: dict[str, int] = {}  # by group


class _DeviceOperation:
    """An operation, as `operations.Operation` describes it, that the device's clock times."""

    def __init__(self, timer: DeviceTimer, name: str, interval: DeviceInterval, is_async: bool):
        self.is_async = is_async
        self.on_dropped: Callable[[Any], object] = partial(timer.unawaited.setdefault, interval)
        self._timer = timer
        self._interval = interval
        self._wait: DeviceInterval | None = None
        self._launch_span = span(f"launch {name}", "launch")
        undo_if_interrupted(self._launch_span.__exit__)
        self._launch_span.__enter__()
        interval.begin()

    def end_launch(self, work: Any) -> None:
        self._launch_span.__exit__()

    def begin_wait(self) -> None:
        if self.is_async and not self._wait and self._timer.is_on_compute_stream():
            self._wait = DeviceInterval(self._timer, wait_span(self._interval.span), is_wait=True)
            self._wait.begin()

    def cancel_wait(self) -> None:
        self._wait = None

    def end(self) -> None:
        self._interval.end()
        if self._wait:
            self._wait.end()
            self._timer.end_unawaited(group_that_was_awaited=self._interval.group)
        elif self.is_async and not self._timer.is_on_compute_stream():
            self._timer.note_side_collective(self._interval)


def launch(
    device: Any, name: str, group: Group, seq: int, size_bytes: int, dtype: bytes, is_async: bool
) -> _DeviceOperation | None:
    """Begin to time a collective on its device, or return None if that cannot be done."""
    last_enqueued[group.name] = seq
    timer = cuda.timer_for(device)
    if timer is None:
        return None
    is_async = is_async or not timer.is_on_compute_stream()
    span(f"enqueued {group.name}", "device")._instant(layout.COUNTER, 0, seq)
    collective_span = group.numbered_span(name, seq, size_bytes, is_async, dtype)
    undo_if_interrupted(collective_span._cancel)
    interval = DeviceInterval(timer, collective_span, group.name, seq)
    return _DeviceOperation(timer, name, interval, is_async)


def hook_stream_waits(hook: Hook, torch_cuda: Any) -> None:
    """Time the compute stream's waits for the streams that collectives were launched on."""

    def begin(stream: Any, event: Any) -> AfterCall | None:
        timer = cuda.active_timer()
        collective = timer.take_side_collective(stream) if timer else None
        if not (timer and collective):
            return None
        wait = DeviceInterval(timer, wait_span(collective.span), is_wait=True, on_stream=stream)
        wait.begin()
        return lambda result: wait.end()

    hook.patch(torch_cuda.Stream, "wait_event", begin)  # `wait_stream` calls it too.
