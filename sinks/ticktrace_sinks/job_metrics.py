"""One job's series. Their number follows its ranks and names, never its events."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ticktrace_analysis.model.spans import PHASES
from ticktrace_schemas import metrics, rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Metric, Sample
from ticktrace_schemas.rows import Array, Flag, Kind, Role
from ticktrace_sinks.job_findings import MAX_LABEL_CHARACTERS, JobFindings
from ticktrace_sinks.totals import Totals

MAX_NAMES, MAX_RANKS_WITH_PHASES = 100, 256
MAX_HISTOGRAMS = 4000  # of names, in all jobs together
OTHER_NAME = "(other)"
_BOUNDS_NS = np.array([round(bound * 1e9) for bound in metrics.BUCKETS_SECONDS])


@dataclass
class _Histogram:
    buckets: Array = field(default_factory=lambda: np.zeros(len(_BOUNDS_NS) + 1, np.int64))
    seconds: float = 0.0

    def observe(self, durations_ns: Array) -> None:
        places = np.searchsorted(_BOUNDS_NS, durations_ns)
        self.buckets += np.bincount(places, minlength=len(self.buckets))
        self.seconds += float(durations_ns.sum(dtype=np.float64)) / 1e9


class JobMetrics:
    def __init__(self, job: str, overflow: Counter[str], histograms: Callable[[], int]) -> None:
        """`histograms` counts those of all the sink's jobs."""
        self.totals, self.findings = Totals(job, overflow), JobFindings(job)
        self.heard_at = 0.0
        self._job, self._overflow, self._all_histograms = job, overflow, histograms
        self._steps, self._skewed = _Histogram(), 0
        self._named: dict[Metric, dict[str, _Histogram]] = {
            metrics.SPAN_DURATION: {},
            metrics.FLOW_LATENCY: {},
        }

    @property
    def histograms(self) -> int:
        return sum(map(len, self._named.values()))

    def observe(self, batch: Batch, new: Array) -> None:
        # A capture's operators would use up the room for names.
        new = new[batch.for_each_event(batch.streams["role"] != Role.CAPTURE)[new]]
        events, ranks = batch.events.take(new), batch.for_each_event(batch.streams["rank"])[new]
        is_span = (events["kind"] == Kind.SPAN) & (events["flags"] & Flag.UNFINISHED == 0)
        spans, ranks = events.take(np.flatnonzero(is_span)), ranks[is_span]
        flows = events.take(np.flatnonzero(events["kind"] == Kind.FLOW))
        self._skewed += int((flows["duration_ns"] < 0).sum())
        for number, at in rows.groups(flows["name"]).items():
            latencies = np.maximum(flows["duration_ns"][at], 0)
            self._histogram(metrics.FLOW_LATENCY, batch.strings[number], len(at)).observe(latencies)
        for number, at in rows.groups(spans["name"]).items():
            name, durations = batch.strings[number], spans["duration_ns"]
            self._histogram(metrics.SPAN_DURATION, name, len(at)).observe(durations[at])
            if name == "step":
                at = at[spans["step"][at] >= 0]
                self._steps.observe(durations[at])
            if name == "step" or (name in PHASES and self._has_phases):
                self._add_time(name, ranks[at], durations[at])
        if self._has_phases:
            for number, at in rows.groups(spans["category"]).items():
                if batch.strings[number] == "collective":
                    self._add_time("collective", ranks[at], spans["duration_ns"][at])

    def samples(self) -> Iterator[Sample]:
        job, steps = self._job, self._steps
        yield Sample(metrics.STEP_DURATION, (job,), steps.seconds, steps.buckets.tolist())
        yield Sample(metrics.FLOWS_SKEWED, (job,), self._skewed)
        for metric, histograms in self._named.items():
            for name, histogram in histograms.items():
                yield Sample(metric, (job, name), histogram.seconds, histogram.buckets.tolist())
        yield from self.totals.samples()
        yield from self.findings.samples
        for number, rank in self.totals.ranks.items():
            labels = job, str(number)
            yield Sample(metrics.RANK_STEPS, labels, rank.steps)
            yield Sample(metrics.RANK_STEP_SECONDS, labels, rank.seconds.get("step", 0.0))
            for phase, seconds in rank.seconds.items() if self._has_phases else ():
                if phase != "step":
                    yield Sample(metrics.RANK_PHASE_SECONDS, (*labels, phase), seconds)

    @property
    def _has_phases(self) -> bool:
        return len(self.totals.ranks) <= MAX_RANKS_WITH_PHASES

    def _histogram(self, metric: Metric, name: str, events: int) -> _Histogram:
        histograms, name = self._named[metric], name[:MAX_LABEL_CHARACTERS]
        is_known = name in histograms or name == "step" or name in PHASES
        if not is_known and not self._has_room(len(histograms)):
            name = OTHER_NAME
            self._overflow["names"] += events
        return histograms.get(name) or histograms.setdefault(name, _Histogram())

    def _has_room(self, names: int) -> bool:
        return names < MAX_NAMES and self._all_histograms() < MAX_HISTOGRAMS

    def _add_time(self, name: str, ranks: Array, durations_ns: Array) -> None:
        numbers, places, counts = np.unique(ranks, return_inverse=True, return_counts=True)
        seconds = np.bincount(places, durations_ns, len(numbers)) / 1e9
        for number, count, spent in zip(
            *(a.tolist() for a in (numbers, counts, seconds)), strict=True
        ):
            if rank := self.totals.ranks.get(number):
                rank.seconds[name] = rank.seconds.get(name, 0.0) + spent
                rank.steps += count if name == "step" else 0
