"""Time on the device, from CUDA events that are read once they have passed. Nothing waits."""

from __future__ import annotations

import atexit
import os
from collections import deque
from typing import TYPE_CHECKING, Any, Callable

from ticktrace import _clock
from ticktrace import _layout as layout
from ticktrace._stream import Stream, process
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._loop import loop

if TYPE_CHECKING:
    from ticktrace._native import Span

_FIRST_TID, _MOST_PENDING, _ANCHOR_NS = 0x7F00_0000, 4096, 10**9
_SCOPE = layout.SCOPES["process"]

_hook: Hook | None = None
_cuda: Any = None
_device: _Device | None = None


def attach(hook: Hook, cuda: Any) -> None:
    global _hook, _cuda
    _hook, _cuda, loop.on_device = hook, cuda, _begin_phase
    atexit.register(finish)


def finish() -> None:
    """What the device has not done by now stays open, and shows as unfinished."""
    if _device and _device.stream is process.stream and _guarded(_may_record):
        _guarded(_device.read)


def use(device: Any) -> None:
    """The model's device is the one that is timed: any other might first need a context."""
    global _device
    stream = process.current()
    if stream and _may_record() and not (_device and _device.stream is stream):
        _device = _guarded(_Device, stream, device)


def begin_collective(device: Any, timed: Span, group: str, seq: int) -> Work | None:
    use(device)
    if not (_device and _device.device == device and _may_record()):
        return None
    span(f"enqueued {group}", "device")._instant(layout.COUNTER, 0, seq)
    work: Work | None = _guarded(Work, _device, timed, group, seq)
    return work


def _begin_phase(name: str) -> Callable[[], None] | None:
    device = _device
    if not (device and device.stream is process.stream and _may_record()):
        return None
    _guarded(device.read)
    work = _guarded(Work, device, span(f"device {name}", "device"))

    def end() -> None:
        work.end()
        while device.ending_with_phase:
            device.ending_with_phase.pop().end()

    return end if work else None


def _may_record() -> bool:
    """An event that is recorded or read while a CUDA graph is being captured would spoil it."""
    return bool(_hook and not _hook.off and not _cuda.is_current_stream_capturing())


def _guarded(call: Callable[..., Any], *args: object) -> Any:
    try:
        return call(*args)
    except Exception as error:
        assert _hook
        _hook.fail(error)
        return None


class Work:
    """From where the current stream is now until `end`. With a group, it is a collective."""

    def __init__(self, device: _Device, timed: Span, group: str = "", seq: int = 0) -> None:
        self._device, self.timed, self.group, self.seq = device, timed, group, seq
        self.step = device.stream.ring.header[layout.STEP]
        self._launch = span(f"launch {timed._parts()[0]}", "launch").__enter__() if group else None
        device.works += 1
        self.flow = span("launch", "flow", key=device.works)
        self.flow._instant(layout.FLOW_START, _SCOPE, 0.0)
        self.first, self.last = device.stamp(), None
        if group:
            timed._range()  # It shows as open until the device is seen to have done it.

    def launched(self) -> None:
        if self._launch:
            self._launch.__exit__()

    def end(self, on: Any = None) -> None:
        if _may_record():
            self.last = _guarded(self._device.stamp, on)
        if self.last:
            _guarded(self._device.add, self)
        else:
            self.timed._cancel()

    def end_after(self, future: Any) -> bool:
        """A stream of ours waits for the future, so that none of the job's has to."""
        # With one hardware queue that wait would hold up whatever is launched after it.
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1" or not future.done():
            return False
        with _cuda.stream(waiter := self._device.waiter(self.group)):
            future.wait()
        self.end(waiter)
        return True

    def end_with_phase(self) -> None:
        self._device.ending_with_phase.append(self)


class _Device:
    _MOST_WAITERS = 3

    def __init__(self, stream: Stream, device: Any) -> None:
        self.stream, self.device, self.works = stream, device, 0
        self.ending_with_phase: deque[Work] = deque(maxlen=_MOST_PENDING)
        self._pending: dict[str, deque[Work]] = {}  # by group, since each completes in order
        self._spare: list[Any] = []
        self._waiters: dict[int, Any] = {}
        self._idle = _cuda.Stream(device, priority=-1)
        self._anchor, self._ticks_per_ms, self._anchor_at = self.stamp(self._idle), 0.0, 0
        self._next_anchor: tuple[Any, int] | None = None
        process.add_name(f"CUDA {device.index}", _FIRST_TID)
        process.add_name(f"CUDA {device.index} collectives", _FIRST_TID + 1)

    def stamp(self, on: Any = None) -> tuple[Any, int]:
        """An event, and a tick that it cannot have passed before."""
        event = self._spare.pop() if self._spare else _cuda.Event(enable_timing=True)
        on, tick = on or _cuda.current_stream(self.device), backend.now()
        event.record(on)
        return event, tick

    def waiter(self, group: str) -> Any:
        number = list(self._pending).index(group) if group in self._pending else len(self._pending)
        if (number := number % self._MOST_WAITERS) not in self._waiters:
            self._waiters[number] = _cuda.Stream(self.device, priority=-1)
        return self._waiters[number]

    def add(self, work: Work) -> None:
        queue = self._pending.setdefault(work.group, deque())
        queue.append(work)
        if len(queue) > _MOST_PENDING:
            queue.popleft().timed._cancel()
            self.stream.ring.header[layout.DROPPED] += 1
        if work.group and work.seq % 16 == 0 and not loop.inside:  # There may be no phases.
            self.read()

    def read(self) -> None:
        """Records what the device has finished."""
        if not self._anchor[0].query():
            return
        self._move_anchor()
        for group, queue in list(self._pending.items()):
            done = None
            while queue and queue[0].last and queue[0].last[0].query():
                self._record(done := queue.popleft())
            if done and group:
                span(f"completed {group}", "device")._instant(layout.COUNTER, 0, done.seq)

    def _move_anchor(self) -> None:
        """An event on an idle stream passes at once, which ties the device's clock to ours."""
        if self._next_anchor and self._next_anchor[0].query():
            self._spare.append(self._anchor[0])
            self._anchor, self._next_anchor = self._next_anchor, None
        tick, ns, _ = _clock.read_anchor(self.stream.ring.header[layout.CLOCK])
        first_tick, first_ns, _ = self.stream.ring.first_anchor
        self._ticks_per_ms = (tick - first_tick) / (ns - first_ns) * 1e6
        if not self._next_anchor and ns >= self._anchor_at:
            self._next_anchor, self._anchor_at = self.stamp(self._idle), ns + _ANCHOR_NS

    def _record(self, work: Work) -> None:
        assert work.last
        (first, launched), (last, _), (anchor, anchored) = work.first, work.last, self._anchor
        start = max(anchored + round(anchor.elapsed_time(first) * self._ticks_per_ms), launched)
        end = start + max(round(first.elapsed_time(last) * self._ticks_per_ms), 0)
        end = min(end, backend.now())
        start, tid = min(start, end), _FIRST_TID + bool(work.group)
        work.timed._record(start, end, work.step, tid)
        work.timed._cancel()
        work.flow._record(start, 0, work.step, tid, layout.FLOW_END, _SCOPE)
        self._spare += first, last
