"""Where a rank stands: what it has open, and for how long it has made no progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ticktrace._shared import frames
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.last_spans import PastSpan
from ticktrace_analysis.model.parts import (
    PHASES,
    START_UP,
    Part,
    classify,
    is_pause,
)
from ticktrace_analysis.model.spans import is_async
from ticktrace_analysis.model.stops import calls, observations
from ticktrace_analysis.model.stops.calls import Call
from ticktrace_analysis.model.stops.observations import CaughtSignal, Ending, StackSample
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.status import OpenSpan, StreamStatus

SILENT_SECONDS = 30.0  # A rank without a heartbeat for so long is silent, whatever the others do.
_MAX_SECONDS_BEHIND = 5.0  # Heartbeats come every second.
_MAX_SET_UP_COLLECTIVES = 20
_MAX_EXCUSED_NS = 1800 * 10**9  # for a pause or a first step
_MAX_GRACE_NS = 900 * 10**9  # A process that lives longer after a signal has not ended by it.


class Position(NamedTuple):
    """A point in a rank's work."""

    span: str | None  # the name of the innermost open span
    step_number: int  # the step that it is in, or without a span its last; -1 for none


class Moment(NamedTuple):
    """A time before a rank's end in which none of its spans began or ended."""

    start_ns: int
    end_ns: int

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns


@dataclass(frozen=True, eq=False)
class RankState:
    """A rank's trainer as of its last heartbeat, or of the moment that `rewinding` has chosen."""

    stream: StreamStatus
    _history: History
    _silence_seconds: Mapping[str, float]  # by stream
    moment: Moment | None = None
    has_waited: bool = False  # It has ended in a wait for others, and so is not at fault.

    @property
    def rank(self) -> int:
        return self.stream.rank

    # What it has open.

    @cached_property
    def entered(self) -> list[Call]:
        """The collectives, messages and waits for them that it has open, oldest first."""
        return [self._call(span) for _, span in self._spans if calls.is_call(span)]

    @cached_property
    def collectives(self) -> list[Call]:
        """Those of `entered` that may be what it waits for."""
        on_thread = [call for call in self.entered if not call.span.flags & EventFlag.RANGE]
        waits_on_thread = [call for call in on_thread if call.span.category == "wait"]
        if waits_on_thread:
            return waits_on_thread
        if self.is_in(Part.DATA) or self.waits_for_worker:
            return on_thread
        # A device, and DDP at the end of a backward pass, may wait without a span that says so.
        if self._history.uses_device or self.is_in(Part.BACKWARD) or self.has_waited:
            return self.entered
        return [call for call in self.entered if not is_async(call.span.args)]

    @property
    def waits_for_worker(self) -> bool:
        """Whether it is blocked on a process that does not train."""
        return self.is_in(Part.WORKER_WAIT)

    @property
    def innermost_span(self) -> OpenSpan | None:
        """The span that its thread is in. A collective that runs beside the thread is not one."""
        on_thread = [
            span
            for _, span in self._spans
            if not span.flags & EventFlag.RANGE or span.category == START_UP
        ]
        return on_thread[-1] if on_thread else None

    @property
    def phase(self) -> str | None:
        """The innermost phase that it has open."""
        return next((span.name for _, span in reversed(self._spans) if span.name in PHASES), None)

    @cached_property
    def pause(self) -> str | None:
        """Which of "checkpoint" and "evaluation" it is in, if either."""
        parts = {part for part, _ in self._spans}
        if Part.CHECKPOINT in parts:
            return "checkpoint"
        # The hooks call a pass without gradients `forward` until no training has followed it.
        is_pass_between_steps = Part.FORWARD in parts and Part.STEP not in parts and self.step >= 0
        return "evaluation" if Part.EVALUATION in parts or is_pass_between_steps else None

    @cached_property
    def step(self) -> int:
        """The place of the step that it is in, or else of its last; -1 for none."""
        order = self._history.order
        places = [
            self._history.last_step.get(self.rank, -1),
            order.current_place(self.rank, self.stream.step, self.stream.seen_ns),
        ]
        for _, span in self._spans:
            places.append(order.current_place(self.rank, span.step, span.start_ns))
        return max(places)

    @property
    def step_number(self) -> int:
        """The job's own number for `step`."""
        return self._history.order.number(self.step)

    @property
    def position(self) -> Position:
        """Its innermost span and its step."""
        span = self.innermost_span
        if span is None:
            return Position(None, self.step_number if self.step >= 0 else -1)
        if span.name == "step":
            return Position(span.name, self.step_number)
        return Position(span.name, max(span.step, -1))

    def is_in(self, wanted: int) -> bool:
        """Whether the thread that trains has a span of this `Part` open."""
        tids = {self.stream.pid, *(span.tid for part, span in self._spans if part == Part.STEP)}
        return any(
            part == wanted and span.tid in tids and span.category != "device"
            for part, span in self._spans
        )

    # What it has done.

    @cached_property
    def last_spans(self) -> list[PastSpan]:
        """Its last spans that show progress, by their starts. Open ones last to its end."""
        last_spans = self._history.last_spans
        # Its end and its last heartbeat may be one tick, and still be rounded differently.
        until_ns = max(self.stream.seen_ns, self.end_ns)
        still_open = [PastSpan.of(span, until_ns) for span in self._history.open_spans(self.stream)]
        spans = filter(self._shows_progress, [*last_spans.finished(self.stream), *still_open])
        return sorted(spans, key=lambda span: span.start_ns)

    @property
    def is_starting(self) -> bool:
        """Whether its last spans still have some of start-up."""
        return any(span.category == START_UP for span in self.last_spans)

    @cached_property
    def last_calls(self) -> list[Call]:
        """The calls among `last_spans`, without the waits for them."""
        spans = (span for span in self.last_spans if span.category != "wait")
        return [self._call(span) for span in spans if calls.is_call(span)]

    @cached_property
    def progress_ns(self) -> int:
        """When one of its spans last began or ended, on its own clock."""
        if self.moment:
            return self.moment.start_ns
        started_ns = min(self.stream.started_ns, self.stream.seen_ns)  # An import starts later.
        known_since_ns = self._history.first_heard_ns.get(self.rank, started_ns)
        last_end_ns = self._history.progress_ns.get(self.rank, known_since_ns)
        return max([last_end_ns, *(span.start_ns for _, span in self._spans)])

    @property
    def idle_ns(self) -> int:
        """The time from its last progress to its end or last heartbeat: late news is no hang."""
        until_ns = self.moment.end_ns if self.moment else self.end_ns
        return max(until_ns - self.progress_ns, 0)

    def may_be_idle_for(self, ns: float) -> bool:
        """A quick test, which for a running rank is true whenever `idle_ns` is above this."""
        return self.stream.seen_ns - self._history.progress_ns.get(self.rank, 0) > ns

    def is_stuck_for(self, ns: float) -> bool:
        """Whether it has been idle for longer than this, and than anything excuses."""
        return self.idle_ns > ns and (not self.is_excused or self.idle_ns > _MAX_EXCUSED_NS)

    @cached_property
    def is_excused(self) -> bool:
        """Whether it is in a pause or its start-up, in which it may make no progress for long."""
        history = self._history
        if any(is_pause(part) for part, _ in self._spans) or self.stream.role != "trainer":
            return True
        if self.rank in history.last_step:
            return False
        if self.step < 0:  # It may never count steps, and be long past its start.
            collectives = (group.finished.get(self.rank, 0) for group in history.groups.all)
            if max(collectives, default=0) >= _MAX_SET_UP_COLLECTIVES:
                return False
        return self.rank in history.seen_from_start or not self.stream.events

    # Its process.

    @property
    def silence_seconds(self) -> float:
        """The time since its last heartbeat, or 0 once it has ended."""
        return 0 if self.stream.has_ended else self._silence_seconds.get(self.stream.stream, 0)

    def is_silent(self, min_silence_seconds: float) -> bool:
        """Whether its heartbeats have stopped, given the shortest silence of any rank."""
        limit = min(min_silence_seconds + _MAX_SECONDS_BEHIND, SILENT_SECONDS)
        return self.silence_seconds > limit

    @cached_property
    def ending(self) -> Ending:
        """How it has ended."""
        return observations.find(Ending, self.stream.open_spans)

    @property
    def has_ended(self) -> bool:
        """Whether it trains no more. A process may linger after its exception."""
        return self.stream.has_ended or self.ending.exception is not None

    @property
    def end_ns(self) -> int:
        """When it began to end, or else its last heartbeat."""
        return self.ending.at_ns or self.stream.seen_ns

    @cached_property
    def caught_signal(self) -> CaughtSignal | None:
        """The signal to end that it has handled, unless it has long outlived that."""
        caught = observations.find(CaughtSignal, self.stream.open_spans)
        return caught if caught.signal and 0 <= self.end_ns - caught.at_ns < _MAX_GRACE_NS else None

    @cached_property
    def termination(self) -> CaughtSignal | None:
        """The signal that has told it to end before anything else ended it, handled or not."""
        ending = self.ending
        caught = self.caught_signal
        # The SIGKILL that follows a scheduler's SIGTERM takes the shipper too, so no end is seen.
        is_gone = self.has_ended or self.silence_seconds > SILENT_SECONDS
        if caught and is_gone:
            return caught
        if ending.exception:
            is_interrupt = ending.exception.type == "KeyboardInterrupt"
            return CaughtSignal(ending.at_ns, "SIGINT") if is_interrupt else None
        if ending.signal not in ("", "SIGKILL") and not ending.has_crashed:
            return CaughtSignal(ending.at_ns, ending.signal, ending.from_parent)
        return None

    @property
    def has_left_a_wait_open(self) -> bool:
        """Whether its script has caught the exception of DDP's wait, and has ended with code 0."""
        return self.stream.state == "finished" and any(
            span.category == "wait" and span.tid == self.stream.pid and calls.is_call(span)
            for span in self._history.open_spans(self.stream)
        )

    @property
    def has_failed(self) -> bool:
        """Whether it has ended in any other way than by finishing its work or with code 0."""
        if self.termination or self.ending.exception or self.has_left_a_wait_open:
            return True
        return self.stream.has_died and self.ending.exit_code != 0

    @cached_property
    def stack_sample(self) -> StackSample:
        """The sample that was taken where it stands, or an empty one."""
        sample = observations.find(StackSample, self._history.open_spans(self.stream))
        return sample if sample.dump or sample.at_ns >= self.progress_ns else StackSample()

    @property
    def is_stopped(self) -> bool:
        """Whether it has had SIGSTOP, or a debugger holds it."""
        return self.stack_sample.stopped

    @cached_property
    def stack(self) -> list[str]:
        """Its Python frames, innermost first, if they are known."""
        if self.stack_sample.dump:
            return frames.shorten(self.entered[0].arguments.stack or []) if self.entered else []
        # The frames of a handler, a watchdog or a later failure are not where it stood.
        sampled = self.stack_sample.stack
        exception = self.ending.exception
        if self.termination:
            return sampled or (exception.stack if exception else [])
        if exception:
            return sampled if exception.is_from_peer and not self.has_waited else exception.stack
        return (sampled or self.ending.stack) if self.moment else (self.ending.stack or sampled)

    @property
    def call_site(self) -> str:
        """The innermost frame of the user's code, or ""."""
        return frames.call_site(self.stack)

    def _call(self, span: OpenSpan) -> Call:
        return calls.read(self._history.groups, self.rank, span)

    def _shows_progress(self, span: OpenSpan) -> bool:
        """A helper thread that logs or polls goes on through a hang, and so does the collector."""
        part, _ = classify(span.category, span.name)
        if span.name in observations.NAMES or part == Part.GC:
            return False
        is_on_main_thread = span.tid == self.stream.pid and not span.flags & EventFlag.RANGE
        return part != Part.NONE or is_on_main_thread or span.category == START_UP

    @cached_property
    def _spans(self) -> list[tuple[int, OpenSpan]]:
        """Its open spans with their parts, outermost first."""
        spans: list[OpenSpan]
        if self.moment:
            start_ns, end_ns = self.moment
            covers = (span for span in self.last_spans if span.start_ns <= start_ns)
            spans = [span for span in covers if span.end_ns >= end_ns]
        else:
            spans = list(filter(self._shows_progress, self._history.open_spans(self.stream)))
            spans.sort(key=lambda span: span.start_ns)
        return [(classify(span.category, span.name)[0], span) for span in spans]
