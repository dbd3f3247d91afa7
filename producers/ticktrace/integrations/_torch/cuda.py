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
from ticktrace._stream import ProcessStream, process
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import Hook, undo_if_interrupted
from ticktrace.integrations._loop import BACKWARD, loop

if TYPE_CHECKING:
    from ticktrace._native import Span

# The device's spans go on two threads of their own, with ids that no real thread has.
_PHASES_TID = 0x7F00_0000
_COLLECTIVES_TID = _PHASES_TID + 1
_MAX_PENDING_INTERVALS = 4096  # for each group
_COLLECTIVES_PER_READ = 16
_ANCHOR_INTERVAL_NS = 10**9
_NS_PER_MS = 1e6
_FLOW_SCOPE = layout.SCOPES["process"]

_Stamp = tuple[Any, int]  # a CUDA event, and a tick that it cannot have passed before

_hook: Hook | None = None
_cuda: Any = None  # `torch.cuda`
_timer: _DeviceTimer | None = None


def attach(hook: Hook, cuda: Any) -> None:
    """Time phases and collectives on the device, from when the job first uses one."""
    global _hook, _cuda
    _hook = hook
    _cuda = cuda
    loop.begin_on_device = _begin_phase
    atexit.register(_finish)


def _finish() -> None:
    """Record what the device has done by exit. The rest stays open, and shows as unfinished."""
    if _timer and _timer.stream is process.stream and _call_or_switch_off(_may_record):
        _timer.end_unawaited()
        _call_or_switch_off(_timer.record_finished)


def use(device: Any) -> None:
    """Make this the device that is timed, unless one is already.

    It has to be one that the job is using, such as the model's: any other might need a context.
    """
    global _timer
    stream = process.current()
    if stream and _may_record() and not (_timer and _timer.stream is stream):
        _timer = _call_or_switch_off(_DeviceTimer, stream, device)


def begin_collective(
    device: Any, collective_span: Span, group: str, seq: int
) -> DeviceInterval | None:
    """Begin to time a collective on its device, or return None if that cannot be done."""
    use(device)
    if not (_timer and _timer.device == device and _may_record()):
        return None
    if not _timer.is_in_backward:
        _timer.end_unawaited()
    span(f"enqueued {group}", "device")._instant(layout.COUNTER, 0, seq)
    interval: DeviceInterval | None = _call_or_switch_off(
        DeviceInterval, _timer, collective_span, group, seq
    )
    return interval


def _begin_phase(name: str) -> Callable[[], None] | None:
    timer = _timer
    if not (timer and timer.stream is process.stream and _may_record()):
        return None
    timer.end_unawaited()
    _call_or_switch_off(timer.record_finished)
    interval = _call_or_switch_off(DeviceInterval, timer, span(f"device {name}", "device"))
    if not interval:
        return None
    undo_if_interrupted(timer.end_unawaited)
    timer.is_in_backward = name == BACKWARD

    def end_phase() -> None:
        interval.end()
        timer.end_unawaited()

    return end_phase


def _may_record() -> bool:
    """Whether events may be used now. They would spoil a CUDA graph that is being captured."""
    return bool(_hook and not _hook.is_off and not _cuda.is_current_stream_capturing())


def _call_or_switch_off(function: Callable[..., Any], *args: object) -> Any:
    """Call a function. If it fails, switch off this hook and not its caller's, and return None."""
    try:
        return function(*args)
    except Exception as error:
        assert _hook
        _hook.fail(error)
        return None


class DeviceInterval:
    """The device's work from where the current CUDA stream is now until `end` is called.

    With a group it is a collective, which is timed for as long as it holds up the stream. When it
    ends on NCCL's own stream cannot be learnt without its future.
    """

    def __init__(
        self, timer: _DeviceTimer, device_span: Span, group: str = "", seq: int = 0
    ) -> None:
        self._timer = timer
        self.span = device_span
        self.group = group
        self.seq = seq
        self.step = timer.stream.ring.header[layout.STEP]
        self.is_overlapped = False  # The stream is not known to have waited for it.
        self._launch_span = None
        if group:
            name, _, _ = device_span._parts()
            self._launch_span = span(f"launch {name}", "launch")
            undo_if_interrupted(self.end_launch)
            self._launch_span.__enter__()
        timer.interval_count += 1
        self.flow = span("launch", "flow", key=timer.interval_count)
        self.flow._instant(layout.FLOW_START, _FLOW_SCOPE, 0.0)
        self.start_stamp = timer.stamp()
        self.end_stamp: _Stamp | None = None
        if group:
            device_span._range()  # It shows as open until the device is seen to have done it.

    def end_launch(self) -> None:
        """End the host's span for the call that launches a collective."""
        if self._launch_span:
            self._launch_span.__exit__()

    def restart(self) -> None:
        """Move the start to now, as the job begins to wait. So far it has run beside the stream."""
        if _may_record() and not self.end_stamp:
            self.start_stamp = _call_or_switch_off(self._timer.stamp) or self.start_stamp

    def end(self) -> None:
        """End the interval where the current stream is now. Calling it again does nothing."""
        if self.end_stamp:
            return
        end_stamp = _call_or_switch_off(self._timer.stamp) if _may_record() else None
        if end_stamp:
            _call_or_switch_off(self._timer.add_pending, self, end_stamp)
        else:
            self.span._cancel()

    def drop_callback(self) -> Callable[[object], object]:
        """Return a native callback for when the job lets go of NCCL's Work without a wait."""
        return partial(self._timer.unawaited.setdefault, self)


class _DeviceTimer:
    """The intervals that one device has yet to finish, and the tie between its clock and ours."""

    def __init__(self, stream: ProcessStream, device: Any) -> None:
        self.stream = stream
        self.device = device
        self.interval_count = 0
        self.is_in_backward = False
        self.unawaited: dict[DeviceInterval, object] = {}  # collectives that the job has let go of
        self._pending: dict[str, deque[DeviceInterval]] = {}  # by group: each completes in order
        self._spare_events: list[Any] = []
        self._idle_stream = _cuda.Stream(device, priority=-1)
        self._anchor = self.stamp(self._idle_stream)
        self._next_anchor: _Stamp | None = None
        self._anchor_due_ns = 0
        self._ticks_per_ms = 0.0
        process.add_name(f"CUDA {device.index}", _PHASES_TID)
        process.add_name(f"CUDA {device.index} collectives", _COLLECTIVES_TID)

    def stamp(self, cuda_stream: Any = None) -> _Stamp:
        """Record an event on a CUDA stream, by default the current one."""
        event = self._spare_events.pop() if self._spare_events else _cuda.Event(enable_timing=True)
        cuda_stream = cuda_stream or _cuda.current_stream(self.device)
        tick = backend.now()
        event.record(cuda_stream)
        return event, tick

    def end_unawaited(self) -> None:
        """End the collectives that the job has let go of without a wait.

        Those of a backward pass are DDP's, which computes until its last launch and then waits.
        So only that last one holds up the stream.
        """
        intervals = list(self.unawaited)
        for interval in intervals:
            interval.is_overlapped = not (self.is_in_backward and interval is intervals[-1])
            interval.end()
            self.unawaited.pop(interval, None)
        self.is_in_backward = False

    def add_pending(self, interval: DeviceInterval, end_stamp: _Stamp) -> None:
        """Queue an interval, to be recorded once the device has passed its end."""
        queue = self._pending.setdefault(interval.group, deque())
        interval.end_stamp = end_stamp
        queue.append(interval)
        if len(queue) > _MAX_PENDING_INTERVALS:
            queue.popleft().span._cancel()
            self.stream.ring.header[layout.DROPPED] += 1
        # Each phase records what is finished, but a job may have no phases.
        if interval.group and interval.seq % _COLLECTIVES_PER_READ == 0 and not loop.is_in_phase:
            self.record_finished()

    def record_finished(self) -> None:
        """Record the intervals that the device has finished."""
        anchor_event, _ = self._anchor
        if not anchor_event.query():
            return
        self._update_anchor()
        for group, queue in list(self._pending.items()):
            finished = None
            while queue and queue[0].end_stamp:
                end_event, _ = queue[0].end_stamp
                if not end_event.query():
                    break
                finished = queue[0]
                finished.span._cancel()  # First, so that an exception cannot leave it open.
                self._record(queue.popleft())
            if finished and group:
                span(f"completed {group}", "device")._instant(layout.COUNTER, 0, finished.seq)

    def _update_anchor(self) -> None:
        """Renew the tie between the clocks: an event on an idle stream passes at once."""
        if self._next_anchor:
            next_event, _ = self._next_anchor
            if next_event.query():
                old_event, _ = self._anchor
                self._anchor = self._next_anchor
                self._next_anchor = None
                self._spare_events.append(old_event)
        now_tick, now_ns, _ = tick_source.read_anchor(self.stream.ring.header[layout.CLOCK])
        first_tick, first_ns, _ = self.stream.ring.first_anchor
        self._ticks_per_ms = (now_tick - first_tick) / (now_ns - first_ns) * _NS_PER_MS
        if not self._next_anchor and now_ns >= self._anchor_due_ns:
            self._next_anchor = self.stamp(self._idle_stream)
            self._anchor_due_ns = now_ns + _ANCHOR_INTERVAL_NS

    def _record(self, interval: DeviceInterval) -> None:
        assert interval.end_stamp
        start_event, launch_tick = interval.start_stamp
        end_event, _ = interval.end_stamp
        anchor_event, anchor_tick = self._anchor
        since_anchor_ms = anchor_event.elapsed_time(start_event)
        duration_ms = 0 if interval.is_overlapped else max(start_event.elapsed_time(end_event), 0)
        # The clocks drift, but the work cannot begin before its launch or end after now.
        start_tick = max(anchor_tick + round(since_anchor_ms * self._ticks_per_ms), launch_tick)
        end_tick = min(start_tick + round(duration_ms * self._ticks_per_ms), backend.now())
        start_tick = min(start_tick, end_tick)
        tid = _COLLECTIVES_TID if interval.group else _PHASES_TID
        interval.span._record(start_tick, end_tick, interval.step, tid)
        interval.flow._record(start_tick, 0, interval.step, tid, layout.FLOW_END, _FLOW_SCOPE)
        self._spare_events += (start_event, end_event)
