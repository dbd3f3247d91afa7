"""Where a rank stands: what it has open, and for how long it has made no progress."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.parts import ASYNC_ARGUMENT, PHASES, Part, classify, is_pause
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.status import STACK_SAMPLE, OpenSpan, StreamStatus

SILENT_SECONDS = 30.0  # A rank without a heartbeat for so long is silent, whatever the others do.
_MAX_SECONDS_BEHIND = 5.0  # Heartbeats come every second.
_MAX_SET_UP_COLLECTIVES = 20
_MAX_EXCUSED_NS = 1800 * 10**9  # for a pause or a first step


class Position(NamedTuple):
    """A point in a rank's work."""

    span: str | None  # the name of the innermost open span
    step_number: int  # the step that it is in, or without a span its last; -1 for none


@dataclass(frozen=True, eq=False)
class RankState:
    """A rank's trainer as of its last heartbeat."""

    stream: StreamStatus
    _history: History
    _silence_seconds: Mapping[str, float]  # by stream

    @property
    def rank(self) -> int:
        return self.stream.rank

    @cached_property
    def entered(self) -> list[OpenSpan]:
        """The collectives, messages and waits for them that it has open, oldest first."""
        return [span for part, span in self._spans if part >= Part.COLLECTIVE]

    @cached_property
    def collectives(self) -> list[OpenSpan]:
        """Those of `entered` that may be what it waits for."""
        on_thread = [span for span in self.entered if not span.flags & EventFlag.RANGE]
        waits_on_thread = [span for span in on_thread if span.category == "wait"]
        if waits_on_thread:
            return waits_on_thread
        if self._is_in(Part.DATA) or self.waits_for_worker:
            return on_thread
        # A device, and DDP at the end of a backward pass, may wait without a span that says so.
        if self._history.uses_device or self._is_in(Part.BACKWARD):
            return self.entered
        return [span for span in self.entered if not re.search(ASYNC_ARGUMENT, span.args)]

    @property
    def waits_for_worker(self) -> bool:
        """Whether it is blocked on a process that does not train."""
        return self._is_in(Part.WORKER_WAIT)

    @property
    def innermost_span(self) -> OpenSpan | None:
        """The span that its thread is in. A collective that runs beside the thread is not one."""
        on_thread = [span for _, span in self._spans if not span.flags & EventFlag.RANGE]
        return on_thread[-1] if on_thread else None

    @property
    def phase(self) -> str | None:
        """The innermost phase that it has open."""
        return next((span.name for _, span in reversed(self._spans) if span.name in PHASES), None)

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

    @cached_property
    def progress_ns(self) -> int:
        """When one of its spans last began or ended, on its own clock."""
        known_since_ns = self._history.first_heard_ns.get(self.rank, self.stream.started_ns)
        last_end_ns = self._history.progress_ns.get(self.rank, known_since_ns)
        return max([last_end_ns, *(span.start_ns for _, span in self._spans)])

    @property
    def idle_ns(self) -> int:
        """The time from its last progress to its last heartbeat: late news is no hang."""
        return max(self.stream.seen_ns - self.progress_ns, 0)

    def may_be_idle_for(self, ns: float) -> bool:
        """A quick test, which is true whenever `idle_ns` is greater than this."""
        return self.stream.seen_ns - self._history.progress_ns.get(self.rank, 0) > ns

    def is_stuck_for(self, ns: float) -> bool:
        """Whether it has been idle for longer than this, and than anything excuses."""
        return self.idle_ns > ns and (not self.is_excused or self.idle_ns > _MAX_EXCUSED_NS)

    @cached_property
    def is_excused(self) -> bool:
        """Whether it is in a pause or its first step, in which it may make no progress for long."""
        history = self._history
        if any(is_pause(part) for part, _ in self._spans):
            return True
        if self.rank in history.last_step:
            return False
        if self.step < 0:  # It may never count steps, and be long past its start.
            collectives = (group.finished.get(self.rank, 0) for group in history.groups.all)
            if max(collectives, default=0) >= _MAX_SET_UP_COLLECTIVES:
                return False
        return self.rank in history.seen_from_start or not self.stream.events

    @property
    def silence_seconds(self) -> float:
        """The time since its last heartbeat, or 0 once it has ended."""
        return 0 if self.stream.has_ended else self._silence_seconds.get(self.stream.stream, 0)

    def is_silent(self, min_silence_seconds: float) -> bool:
        """Whether its heartbeats have stopped, given the shortest silence of any rank."""
        limit = min(min_silence_seconds + _MAX_SECONDS_BEHIND, SILENT_SECONDS)
        return self.silence_seconds > limit

    @cached_property
    def stack_sample(self) -> dict[str, Any]:
        """What the shipper has seen of it from outside: `stopped`, `cpu_percent` and `stack`."""
        for span in self._history.open_spans(self.stream):
            if span.name == STACK_SAMPLE:
                try:
                    return dict(json.loads(span.args))
                except (ValueError, TypeError, RecursionError):
                    break
        return {}

    @property
    def is_stopped(self) -> bool:
        """Whether it has had SIGSTOP, or a debugger holds it."""
        return bool(self.stack_sample.get("stopped"))

    @property
    def stack(self) -> list[str]:
        """Its Python frames, innermost first, if the shipper could read them."""
        return self.stack_sample.get("stack") or []

    def _is_in(self, wanted: int) -> bool:
        """Whether the thread that trains has a span of this `Part` open."""
        tids = {self.stream.pid, *(span.tid for part, span in self._spans if part == Part.STEP)}
        return any(
            part == wanted and span.tid in tids and span.category != "device"
            for part, span in self._spans
        )

    @cached_property
    def _spans(self) -> list[tuple[int, OpenSpan]]:
        """Its open spans with their parts, outermost first, but for those of helper threads."""
        spans = []
        for span in sorted(self._history.open_spans(self.stream), key=lambda span: span.start_ns):
            if span.name == STACK_SAMPLE:
                continue
            part, _ = classify(span.category, span.name)
            is_on_main_thread = span.tid == self.stream.pid and not span.flags & EventFlag.RANGE
            if part != Part.NONE or is_on_main_thread:
                spans.append((part, span))
        return spans
