"""One job's series. Their number follows its ranks and names, never its events."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ticktrace_analysis.model.cells import LastStep
from ticktrace_analysis.model.parts import ASYNC_ARGUMENT, PHASES
from ticktrace_schemas import metrics, rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.metrics import Metric, Sample
from ticktrace_schemas.rows import Array, EventFlag, EventKind, StreamRole
from ticktrace_sinks.job_findings import MAX_LABEL_CHARACTERS, JobFindings
from ticktrace_sinks.totals import Totals

MAX_NAMES = 100
MAX_RANKS_WITH_PHASES = 256
MAX_HISTOGRAMS = 4000  # of names, in all jobs together
OTHER_NAME = "(other)"
_BOUNDS_NS = np.array([round(bound * 1e9) for bound in metrics.BUCKETS_SECONDS])


@dataclass
class _Histogram:
    buckets: Array = field(default_factory=lambda: np.zeros(len(_BOUNDS_NS) + 1, np.int64))
    seconds: float = 0.0

    def observe(self, durations_ns: Array) -> None:
        bucket_indexes = np.searchsorted(_BOUNDS_NS, durations_ns)
        self.buckets += np.bincount(bucket_indexes, minlength=len(self.buckets))
        self.seconds += float(durations_ns.sum(dtype=np.float64)) / 1e9


def _blocking_communication(spans: Columns, strings: Sequence[str]) -> Array:
    """The positions of the synchronous collectives, and of the waits for the others."""
    is_blocking = np.zeros(len(spans), bool)
    for code, of_category in rows.positions_by_key(spans["category"]).items():
        if strings[code] not in ("collective", "wait"):
            continue
        args_codes, indexes = np.unique(spans["args"][of_category], return_inverse=True)
        args = [strings[args_code] for args_code in args_codes.tolist()]
        if strings[code] == "wait":
            blocks = ['"group"' in text for text in args]
        else:
            blocks = [not re.search(ASYNC_ARGUMENT, text) for text in args]
        is_blocking[of_category] = np.array(blocks)[indexes]
    return np.flatnonzero(is_blocking)


class JobMetrics:
    """All series of one job: its histograms and times, beside its totals and its findings."""

    def __init__(
        self, job: str, overflow: Counter[str], count_all_histograms: Callable[[], int]
    ) -> None:
        """`overflow` and the histograms that are counted are those of all the sink's jobs."""
        self.totals = Totals(job, overflow)
        self.findings = JobFindings(job)
        self.heard_at = 0.0
        self._job = job
        self._overflow = overflow
        self._count_all_histograms = count_all_histograms
        self._steps = _Histogram()
        self._skewed_flows = 0
        self._named: dict[Metric, dict[str, _Histogram]] = {
            metrics.SPAN_DURATION: {},
            metrics.FLOW_LATENCY: {},
        }

    @property
    def histogram_count(self) -> int:
        """How many names of spans and flows have a histogram."""
        return sum(map(len, self._named.values()))

    def observe(self, batch: Batch, new: Array) -> None:
        """Counts the events at these positions of a batch."""
        # A capture's operators would use up the room for names.
        new = new[batch.per_event(batch.streams["role"] != StreamRole.CAPTURE)[new]]
        events = batch.events.take(new)
        ranks = batch.per_event(batch.streams["rank"])[new]
        is_span = (events["kind"] == EventKind.SPAN) & (events["flags"] & EventFlag.UNFINISHED == 0)
        is_flow = events["kind"] == EventKind.FLOW
        self._observe_flows(events.take(np.flatnonzero(is_flow)), batch.strings)
        self._observe_spans(events.take(np.flatnonzero(is_span)), ranks[is_span], batch.strings)

    def samples(self) -> Iterator[Sample]:
        """The current value of each series."""
        job = self._job
        yield Sample(
            metrics.STEP_DURATION, (job,), self._steps.seconds, self._steps.buckets.tolist()
        )
        yield Sample(metrics.FLOWS_SKEWED, (job,), self._skewed_flows)
        for metric, histograms in self._named.items():
            for name, histogram in histograms.items():
                yield Sample(metric, (job, name), histogram.seconds, histogram.buckets.tolist())
        yield from self.totals.samples()
        yield from self.findings.samples
        has_phases = self._has_phases
        for rank, totals in self.totals.ranks.items():
            labels = job, str(rank)
            yield Sample(metrics.RANK_STEPS, labels, totals.steps)
            yield Sample(metrics.RANK_STEP_SECONDS, labels, totals.seconds.get("step", 0.0))
            if has_phases:
                for phase, seconds in totals.seconds.items():
                    if phase != "step":
                        yield Sample(metrics.RANK_PHASE_SECONDS, (*labels, phase), seconds)

    def _observe_flows(self, flows: Columns, strings: Sequence[str]) -> None:
        self._skewed_flows += int((flows["duration_ns"] < 0).sum())
        for code, named in rows.positions_by_key(flows["name"]).items():
            histogram = self._histogram(metrics.FLOW_LATENCY, strings[code], len(named))
            histogram.observe(np.maximum(flows["duration_ns"][named], 0))

    def _observe_spans(self, spans: Columns, ranks: Array, strings: Sequence[str]) -> None:
        durations_ns = spans["duration_ns"]
        for code, named in rows.positions_by_key(spans["name"]).items():
            name = strings[code]
            self._histogram(metrics.SPAN_DURATION, name, len(named)).observe(durations_ns[named])
            if name == "step":
                steps = named[spans["step"][named] >= 0]
                wall_ns = self._wall_times_ns(spans.take(steps), ranks[steps])
                self._steps.observe(wall_ns)
                self._add_time(name, ranks[steps], wall_ns)
            elif name in PHASES and self._has_phases:
                self._add_time(name, ranks[named], durations_ns[named])
        if self._has_phases:
            blocking = _blocking_communication(spans, strings)
            self._add_time("collective", ranks[blocking], durations_ns[blocking])

    def _wall_times_ns(self, steps: Columns, ranks: Array) -> Array:
        """Each step's time from the end of the one before it, if that is its rank's last."""
        wall_ns = steps["duration_ns"].copy()
        ends_ns = steps["start_ns"] + wall_ns
        by_step = zip(ranks.tolist(), steps["step"].tolist(), ends_ns.tolist(), strict=True)
        for position, (rank, step, end_ns) in enumerate(by_step):
            totals = self.totals.ranks.get(rank)
            if totals:
                last = totals.last_step
                if last.step == step - 1 and end_ns - last.end_ns > wall_ns[position]:
                    wall_ns[position] = end_ns - last.end_ns
                totals.last_step = LastStep(step, end_ns)
        return wall_ns

    @property
    def _has_phases(self) -> bool:
        return len(self.totals.ranks) <= MAX_RANKS_WITH_PHASES

    def _histogram(self, metric: Metric, name: str, events: int) -> _Histogram:
        histograms = self._named[metric]
        name = name[:MAX_LABEL_CHARACTERS]
        is_known = name in histograms or name == "step" or name in PHASES
        if not is_known and not self._has_room(len(histograms)):
            name = OTHER_NAME
            self._overflow["names"] += events
        return histograms.get(name) or histograms.setdefault(name, _Histogram())

    def _has_room(self, names: int) -> bool:
        return names < MAX_NAMES and self._count_all_histograms() < MAX_HISTOGRAMS

    def _add_time(self, name: str, ranks: Array, durations_ns: Array) -> None:
        distinct, indexes, counts = np.unique(ranks, return_inverse=True, return_counts=True)
        sums = np.bincount(indexes, durations_ns, len(distinct)) / 1e9
        by_rank = zip(distinct.tolist(), counts.tolist(), sums.tolist(), strict=True)
        for rank, count, seconds in by_rank:
            totals = self.totals.ranks.get(rank)
            if totals:
                totals.seconds[name] = totals.seconds.get(name, 0.0) + seconds
                if name == "step":
                    totals.steps += count
