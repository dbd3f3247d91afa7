"""Time on the device, from CUDA events that are read once they have passed.

Nothing here waits, uses a future, or selects a stream: to leave `torch.cuda.stream(...)` makes the
previous device current, which gives every rank of a script without `set_device` a context on GPU 0.
"""

from __future__ import annotations

import atexit
from collections import deque
from typing import TYPE_CHECKING, Any, Callable

from ticktrace._device import DeviceWatch
from ticktrace._shared import layout, tick_source
from ticktrace._stream import ProcessStream, process
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import Hook, undo_if_interrupted
from ticktrace.integrations._loop import loop
from ticktrace.integrations._phases import COMPILE, DATA, ROLLOUT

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
_timer: DeviceTimer | None = None


def attach(hook: Hook, cuda: Any) -> None:
    """Time phases and collectives on the device, from when the job first uses one."""
    global _hook, _cuda
    _hook = hook
    _cuda = cuda
    atexit.register(_finish)


def _finish() -> None:
    """Record what the device has done by exit. The rest stays open, and shows as unfinished."""
    timer = _call_or_switch_off(active_timer)
    if timer:
        timer.end_unawaited()
        _call_or_switch_off(timer.record_finished)


def active_timer() -> DeviceTimer | None:
    """Return the timer, if there is one and events may be used now."""
    return _timer if _timer and _timer.stream is process.stream and _may_record() else None


def timer_for(device: Any) -> DeviceTimer | None:
    """Return the timer if it times this device. The first device that is asked for is timed.

    It has to be one that the job is using, such as the model's: any other might need a context.
    """
    global _timer
    stream = process.current()
    if not (stream and _may_record()):
        return None
    if not (_timer and _timer.stream is stream):
        _timer = _call_or_switch_off(DeviceTimer, stream, device)
        loop.begin_on_device = _begin_phase
        if tick_source.uses_extension:  # Only its thread samples what the reader posts.
            stream.resources.device = DeviceWatch(stream.ring, _cuda, device)
    return _timer if _timer and _timer.device == device else None


def _begin_phase(name: str) -> Callable[[], None] | None:
    timer = None if name == COMPILE else active_timer()
    if timer is None:
        return None
    timer.end_unawaited()
    _call_or_switch_off(timer.record_finished)
    if name == DATA:
        undo_if_interrupted(timer.show_pending)
        timer.hide_pending()
        return timer.show_pending
    _call_or_switch_off(timer.note_compute_stream)
    if name == ROLLOUT:  # Generation waits for each token, so the host's clock times it.
        return None
    interval = DeviceInterval(timer, span(f"device {name}", "device"))
    interval.begin()
    return interval.end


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
    """The device's work on a CUDA stream, by default the current one, from `begin` to `end`.

    It is a phase; a collective, which has a group; or the wait for a collective.
    """

    def __init__(
        self,
        timer: DeviceTimer,
        device_span: Span,
        group: str = "",
        seq: int = 0,
        *,
        is_wait: bool = False,
        on_stream: Any = None,
    ) -> None:
        self._timer = timer
        self._on_stream = on_stream
        self.span = device_span
        self.group = group
        self.seq = seq
        self.step = timer.step
        self.tid = _COLLECTIVES_TID if group or is_wait else _PHASES_TID
        self.has_length = True  # False where nothing tells when it has ended
        self.start_stamp: _Stamp | None = None
        self.end_stamp: _Stamp | None = None
        self.flow: Span | None = None
        if not is_wait:
            timer.flow_count += 1
            self.flow = span("launch", "flow", key=timer.flow_count)

    def begin(self) -> None:
        """Begin the interval where the stream is now."""
        if self.flow:
            self.flow._instant(layout.FLOW_START, _FLOW_SCOPE, 0.0)
        self.start_stamp = self._stamp()
        if self.group:
            self.span._range()  # It shows as open until the device is seen to have done it.

    def end(self) -> None:
        """End the interval where the stream is now. Calling it again does nothing."""
        if self.end_stamp:
            return
        end_stamp = self._stamp() if self.start_stamp else None
        if end_stamp:
            _call_or_switch_off(self._timer.add_pending, self, end_stamp)
        else:
            self.span._cancel()

    def _stamp(self) -> _Stamp | None:
        if not _may_record():
            return None
        stamp: _Stamp | None = _call_or_switch_off(self._timer.stamp, self._on_stream)
        return stamp


class DeviceTimer:
    """The intervals that one device has yet to finish, and the tie between its clock and ours."""

    def __init__(self, stream: ProcessStream, device: Any) -> None:
        self.stream = stream
        self.device = device
        self.flow_count = 0
        self.unawaited: dict[DeviceInterval, object] = {}  # collectives that the job has let go of
        self._compute_stream: Any = None  # the one that the last phase began on
        # Those of this step that ran on other streams, and that the compute stream may wait for.
        self._side_collectives: deque[DeviceInterval] = deque(maxlen=_MAX_PENDING_INTERVALS)
        self._pending: dict[str, deque[DeviceInterval]] = {}  # by group: each completes in order
        self._hidden: list[DeviceInterval] = []
        self._callbacks: deque[tuple[Any, Callable[[], None]]] = deque(
            maxlen=_MAX_PENDING_INTERVALS
        )
        self._spare_events: list[Any] = []
        self._idle_stream = _cuda.Stream(device, priority=-1)
        self._anchor = self.stamp(self._idle_stream)
        self._next_anchor: _Stamp | None = None
        self._anchor_due_ns = 0
        self._ticks_per_ms = 0.0
        process.add_name(f"CUDA {device.index}", _PHASES_TID)
        process.add_name(f"CUDA {device.index} collectives", _COLLECTIVES_TID)

    @property
    def step(self) -> int:
        """The step that the host is in."""
        return self.stream.ring.header[layout.STEP]

    def stamp(self, cuda_stream: Any = None) -> _Stamp:
        """Record an event on a CUDA stream, by default the current one."""
        event = self._spare_events.pop() if self._spare_events else _cuda.Event(enable_timing=True)
        cuda_stream = cuda_stream or _cuda.current_stream(self.device)
        tick = backend.now()
        event.record(cuda_stream)
        return event, tick

    def when_passed(self, callback: Callable[[], None]) -> None:
        """Call back at a later phase, once the current stream has come as far as it is now."""
        event, _ = self.stamp()
        self._callbacks.append((event, callback))

    def note_compute_stream(self) -> None:
        """Take the current stream for the one that the job computes on."""
        self._compute_stream = _cuda.current_stream(self.device)

    def is_on_compute_stream(self) -> bool:
        """Whether the current stream is the compute stream. Before any phase, every one is."""
        if self._compute_stream is None:
            return True
        return bool(_cuda.current_stream(self.device) == self._compute_stream)

    def note_side_collective(self, interval: DeviceInterval) -> None:
        """Note a collective that has held up another stream than the compute stream."""
        self._side_collectives.append(interval)

    def take_side_collective(self, waiting_stream: Any) -> DeviceInterval | None:
        """Return the collective that a stream is taken to wait for, if it is the compute stream.

        That is the oldest that it has not waited for yet, or else the last of this step.
        """
        collectives = self._side_collectives
        while collectives and collectives[0].step != self.step:
            collectives.popleft()
        if not collectives or waiting_stream != self._compute_stream:
            return None
        return collectives.popleft() if len(collectives) > 1 else collectives[0]

    def end_unawaited(self, group_that_was_awaited: str | None = None) -> None:
        """End the collectives that the job has let go of without a wait, or those of one group.

        A group's collectives complete in order, so a wait for a later one is a wait for these.
        """
        for interval in list(self.unawaited):
            if group_that_was_awaited in (None, interval.group):
                if not interval.end_stamp:
                    interval.has_length = group_that_was_awaited is not None
                    interval.end()
                self.unawaited.pop(interval, None)

    def hide_pending(self) -> None:
        """Stop showing collectives as open, as the host waits for data and cannot see them end."""
        self._hidden = [each for group, queue in self._pending.items() if group for each in queue]
        for interval in self._hidden:
            interval.span._cancel()

    def show_pending(self) -> None:
        """Undo `hide_pending`."""
        hidden = self._hidden
        self._hidden = []
        for interval in hidden:
            interval.span._range()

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
        """Record the intervals that the device has finished, and make the calls that are due."""
        while self._callbacks and self._callbacks[0][0].query():
            event, callback = self._callbacks.popleft()
            self._spare_events.append(event)
            callback()
        anchor_event, _ = self._anchor
        if not anchor_event.query():
            return
        self._update_anchor()
        for group, queue in list(self._pending.items()):
            completed_seq = -1
            while queue and queue[0].end_stamp:
                end_event, _ = queue[0].end_stamp
                if not end_event.query():
                    break
                completed_seq = max(queue[0].seq, completed_seq)
                queue[0].span._cancel()  # First, so that an exception cannot leave it open.
                self._record(queue.popleft())
            if completed_seq >= 0 and group:
                span(f"completed {group}", "device")._instant(layout.COUNTER, 0, completed_seq)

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
        assert interval.start_stamp
        assert interval.end_stamp
        start_event, launch_tick = interval.start_stamp
        end_event, _ = interval.end_stamp
        anchor_event, anchor_tick = self._anchor
        since_anchor_ms = anchor_event.elapsed_time(start_event)
        duration_ms = max(start_event.elapsed_time(end_event), 0) if interval.has_length else 0
        # The clocks drift, but the work cannot begin before its launch or end after now.
        start_tick = max(anchor_tick + round(since_anchor_ms * self._ticks_per_ms), launch_tick)
        end_tick = min(start_tick + round(duration_ms * self._ticks_per_ms), backend.now())
        start_tick = min(start_tick, end_tick)
        tid = interval.tid
        interval.span._record(start_tick, end_tick, interval.step, tid)
        if interval.flow:
            interval.flow._record(start_tick, 0, interval.step, tid, layout.FLOW_END, _FLOW_SCOPE)
        self._spare_events += (start_event, end_event)
