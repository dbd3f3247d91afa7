"""Time on the device, from CUDA events that are read once they have passed.

Nothing here waits, uses a future, or selects a stream: to leave `torch.cuda.stream(...)` makes the
previous device current, which gives every rank of a script without `set_device` a context on GPU 0.
"""

from __future__ import annotations

import atexit
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from ticktrace._shared import layout, tick_source
from ticktrace._stream import Stream, process
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import Hook, if_cut_short
from ticktrace.integrations._loop import BACKWARD, loop

if TYPE_CHECKING:
    from ticktrace._native import Span

_FIRST_TID, _MOST_PENDING, _ANCHOR_NS = 0x7F00_0000, 4096, 10**9
_SCOPE = layout.SCOPES["process"]
_Stamp = tuple[Any, int]  # an event, and a tick that it cannot have passed before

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
        _device.end_unawaited()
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
    if not _device.is_in_backward:
        _device.end_unawaited()
    span(f"enqueued {group}", "device")._instant(layout.COUNTER, 0, seq)
    work: Work | None = _guarded(Work, _device, timed, group, seq)
    return work


def _begin_phase(name: str) -> Callable[[], None] | None:
    device = _device
    if not (device and device.stream is process.stream and _may_record()):
        return None
    device.end_unawaited()
    _guarded(device.read)
    work = _guarded(Work, device, span(f"device {name}", "device"))
    if not work:
        return None
    if_cut_short(device.end_unawaited)
    device.is_in_backward = name == BACKWARD

    def end() -> None:
        work.end()
        device.end_unawaited()

    return end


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
    """From where the current stream is now until `end`. With a group, it is a collective.

    A collective is timed for as long as it holds up the stream. When it ends on NCCL's own stream
    cannot be learnt without its future.
    """

    def __init__(self, device: _Device, timed: Span, group: str = "", seq: int = 0) -> None:
        self._device, self.timed, self.group, self.seq = device, timed, group, seq
        self.step = device.stream.ring.header[layout.STEP]
        self.is_overlapped = False  # The stream is not known to have waited for it.
        self._launch = None
        if group:
            self._launch = span(f"launch {timed._parts()[0]}", "launch")
            if_cut_short(self.launched)
            self._launch.__enter__()
        device.works += 1
        self.flow = span("launch", "flow", key=device.works)
        self.flow._instant(layout.FLOW_START, _SCOPE, 0.0)
        self.first = device.stamp()
        self.last: _Stamp | None = None
        if group:
            timed._range()  # It shows as open until the device is seen to have done it.

    def launched(self) -> None:
        if self._launch:
            self._launch.__exit__()

    def restart(self) -> None:
        """The job begins to wait for it. Until now it has run beside the stream."""
        if _may_record() and not self.last:
            self.first = _guarded(self._device.stamp) or self.first

    def end(self) -> None:
        if self.last:
            return
        last = _guarded(self._device.stamp) if _may_record() else None
        if last:
            _guarded(self._device.add, self, last)
        else:
            self.timed._cancel()

    def drop_callback(self) -> Callable[[object], object]:
        """For a weak reference to NCCL's Work, which the job may let go of without a wait."""
        return partial(self._device.unawaited.setdefault, self)


class _Device:
    def __init__(self, stream: Stream, device: Any) -> None:
        self.stream, self.device, self.works = stream, device, 0
        self.is_in_backward = False
        self.unawaited: dict[Work, object] = {}  # the collectives that the job has let go of
        self._pending: dict[str, deque[Work]] = {}  # by group, since each completes in order
        self._spare: list[Any] = []
        self._idle = _cuda.Stream(device, priority=-1)
        self._anchor, self._ticks_per_ms, self._anchor_at = self.stamp(self._idle), 0.0, 0
        self._next_anchor: _Stamp | None = None
        process.add_name(f"CUDA {device.index}", _FIRST_TID)
        process.add_name(f"CUDA {device.index} collectives", _FIRST_TID + 1)

    def stamp(self, on: Any = None) -> _Stamp:
        event = self._spare.pop() if self._spare else _cuda.Event(enable_timing=True)
        on, tick = on or _cuda.current_stream(self.device), backend.now()
        event.record(on)
        return event, tick

    def end_unawaited(self) -> None:
        """A backward pass's are DDP's. It computes until its last launch, and then waits."""
        works = list(self.unawaited)
        for work in works:
            work.is_overlapped = not (self.is_in_backward and work is works[-1])
            work.end()
            self.unawaited.pop(work, None)
        self.is_in_backward = False

    def add(self, work: Work, last: _Stamp) -> None:
        queue = self._pending.setdefault(work.group, deque())
        work.last = last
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
                done = queue[0]
                done.timed._cancel()
                self._record(queue.popleft())
            if done and group:
                span(f"completed {group}", "device")._instant(layout.COUNTER, 0, done.seq)

    def _move_anchor(self) -> None:
        """An event on an idle stream passes at once, which ties the device's clock to ours."""
        if self._next_anchor and self._next_anchor[0].query():
            spent = self._anchor[0]
            self._anchor, self._next_anchor = self._next_anchor, None
            self._spare.append(spent)
        tick, ns, _ = tick_source.read_anchor(self.stream.ring.header[layout.CLOCK])
        first_tick, first_ns, _ = self.stream.ring.first_anchor
        self._ticks_per_ms = (tick - first_tick) / (ns - first_ns) * 1e6
        if not self._next_anchor and ns >= self._anchor_at:
            self._next_anchor, self._anchor_at = self.stamp(self._idle), ns + _ANCHOR_NS

    def _record(self, work: Work) -> None:
        assert work.last
        (first, launched), (last, _), (anchor, anchored) = work.first, work.last, self._anchor
        start = max(anchored + round(anchor.elapsed_time(first) * self._ticks_per_ms), launched)
        length_ms = 0 if work.is_overlapped else max(first.elapsed_time(last), 0)
        end = min(start + round(length_ms * self._ticks_per_ms), backend.now())
        start, tid = min(start, end), _FIRST_TID + bool(work.group)
        work.timed._record(start, end, work.step, tid)
        work.flow._record(start, 0, work.step, tid, layout.FLOW_END, _SCOPE)
        self._spare += first, last
