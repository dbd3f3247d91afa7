"""Where a rank stands: what it has open, and for how long it has made no progress."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ticktrace_analysis.model.job import SILENT_SECONDS, JobModel
from ticktrace_analysis.model.spans import PHASES, Part, classify
from ticktrace_schemas.rows import Flag
from ticktrace_schemas.status import STACK_SAMPLE, OpenSpan, Status

_BEHIND_SECONDS = 5.0  # Heartbeats come every second.
_SET_UP_COLLECTIVES = 20


@dataclass(frozen=True, eq=False)
class RankState:
    job: JobModel
    stream: Status

    @property
    def rank(self) -> int:
        return self.stream.rank

    @cached_property
    def spans(self) -> list[tuple[int, OpenSpan]]:
        """With their parts, outermost first. Those of other threads say nothing of the training."""
        ordered = sorted(self._open, key=lambda span: span.start_ns)
        parts = ((classify(s.category, s.name)[0], s) for s in ordered if s.name != STACK_SAMPLE)
        return [
            (part, span)
            for part, span in parts
            if part != Part.NONE or (span.tid == self.stream.pid and not span.flags & Flag.RANGE)
        ]

    @cached_property
    def collectives(self) -> list[OpenSpan]:
        return [span for part, span in self.spans if part >= Part.COLLECTIVE]

    @property
    def innermost(self) -> OpenSpan | None:
        """A collective that runs beside the thread is not where the thread is."""
        on_thread = [span for _, span in self.spans if not span.flags & Flag.RANGE]
        return on_thread[-1] if on_thread else None

    @property
    def phase(self) -> str | None:
        return next((span.name for _, span in reversed(self.spans) if span.name in PHASES), None)

    @cached_property
    def step(self) -> int:
        """The place of the step that it is in, or else of its last."""
        history = self.job.history
        claims = [(self.stream.step, self.stream.seen_ns)]
        claims += [(span.step, span.start_ns) for _, span in self.spans]
        places = (history.order.current_place(self.rank, *claim) for claim in claims)
        return max(history.last_step.get(self.rank, -1), *places)

    @property
    def step_number(self) -> int:
        return self.job.history.order.number(self.step)

    @property
    def place(self) -> str:
        span = self.innermost
        if span is None:
            return f"after step {self.step_number}" if self.step >= 0 else "outside any span"
        if span.name == "step":
            return f"in step {self.step_number}, outside its phases"
        return f"in `{span.name}`" + f" of step {span.step}" * (span.step >= 0)

    @cached_property
    def progress_ns(self) -> int:
        history = self.job.history
        unknown = history.first_heard_ns.get(self.rank, self.stream.started_ns)
        ended = history.progress_ns.get(self.rank, unknown)
        return max([ended, *(span.start_ns for _, span in self.spans)])

    @property
    def idle_ns(self) -> int:
        """Up to its last heartbeat, and on its own clock: late news does not look like a hang."""
        return max(self.stream.seen_ns - self.progress_ns, 0)

    @cached_property
    def excuse(self) -> str | None:
        """Why it may be quiet for long."""
        history = self.job.history
        if pauses := [span.name for part, span in self.spans if part == Part.PAUSE]:
            return pauses[0]
        has_just_begun = self.rank in history.seen_from_start or not self.stream.events
        if self.step < 0:  # It may never count steps, and be long past its start.
            numbers = (group.finished.get(self.rank, 0) for group in history.groups.all)
            has_just_begun &= max(numbers, default=0) < _SET_UP_COLLECTIVES
        return "first step" if has_just_begun and self.rank not in history.last_step else None

    @property
    def silence(self) -> float:
        return 0 if self.stream.ended else (self.job.silence or {}).get(self.stream.stream, 0)

    def is_silent(self, freshest: float) -> bool:
        """`freshest` is the least silence of any rank."""
        return self.silence > min(freshest + _BEHIND_SECONDS, SILENT_SECONDS)

    @cached_property
    def sample(self) -> dict[str, Any]:
        """What the shipper has seen from outside: `stopped`, `cpu_percent` and `stack`."""
        for span in self._open:
            if span.name == STACK_SAMPLE:
                try:
                    return dict(json.loads(span.args))
                except (ValueError, TypeError, RecursionError):
                    break
        return {}

    @property
    def _open(self) -> list[OpenSpan]:
        return self.job.history.open_spans(self.stream)


def standings(job: JobModel) -> dict[int, RankState]:
    """None for imported files, which end where their profiler stopped."""
    streams = job.trainers.items() if job.silence is not None else ()
    return {rank: RankState(job, stream) for rank, stream in sorted(streams) if not stream.imported}
