"""One job's series. Their number follows its ranks and names, never its events."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ticktrace_analysis.model.arrays import distinct
from ticktrace_analysis.model.episodes import WARNING_SHARE
from ticktrace_analysis.model.parts import PHASES
from ticktrace_schemas import metrics, rows
from ticktrace_schemas.metrics import Metric, Sample
from ticktrace_schemas.rows import Array
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.summary import TIMED_PHASES, Summary, Tally
from ticktrace_sinks import resource_metrics
from ticktrace_sinks.job_findings import MAX_LABEL_CHARACTERS
from ticktrace_sinks.totals import RankTotals, Totals

MAX_NAMES = 100
MAX_RANKS_WITH_PHASES = 256
MAX_RANKS_WITH_RESOURCES = 4096  # of the jobs that have them for every rank, together
MAX_LATE_RANKS_WITH_RESOURCES = 16  # of any other job
MAX_HISTOGRAMS = 4000  # of names, in all jobs together
OTHER_NAME = "(other)"
_STEP_BOUNDS_NS = np.array([round(bound * 1e9) for bound in metrics.STEP_DURATION.bounds])


class _Histogram:
    def __init__(self, metric: Metric) -> None:
        self.buckets = np.zeros(len(metric.bounds) + 1, np.int64)
        self.seconds = 0.0

    def add(self, buckets: Array, counts: Array | None, seconds: float) -> None:
        self.buckets += np.bincount(buckets, counts, len(self.buckets)).astype(np.int64)
        self.seconds += seconds


def share_room_for_resources(jobs: Iterable["JobMetrics"]) -> None:
    """Decides which of a sink's jobs serve every rank's resources. The first come first."""
    room = MAX_RANKS_WITH_RESOURCES
    for job in jobs:
        ranks = len(job.totals.ranks)
        job.has_room_for_resources = ranks <= min(room, MAX_RANKS_WITH_PHASES)
        if job.has_room_for_resources:
            room -= ranks


class JobMetrics:
    """One job's histograms and times, beside its totals."""

    def __init__(
        self,
        job: str,
        seen: SeenEvents,
        overflow: Counter[str],
        count_all_histograms: Callable[[], int],
    ) -> None:
        """`overflow` and the histograms that are counted are those of all the sink's jobs."""
        self.totals = Totals(job, seen, overflow)
        self.has_room_for_resources = True  # in the sink, for those of every rank
        self._job = job
        self._overflow = overflow
        self._count_all_histograms = count_all_histograms
        self._steps = _Histogram(metrics.STEP_DURATION)
        self._skewed_flows = 0
        self._named: dict[Metric, dict[str, _Histogram]] = {
            metrics.SPAN_DURATION: {},
            metrics.FLOW_LATENCY: {},
        }

    @property
    def histogram_count(self) -> int:
        """How many names of spans and flows have a histogram."""
        return sum(map(len, self._named.values()))

    def observe(self, summary: Summary) -> None:
        """Counts a summary without its repeats."""
        if len(summary.steps):
            self._observe_steps(summary.steps.rows)
        self._observe_buckets(summary.tally)
        if self._has_phases:
            runs = summary.tally.runs
            for phase in (name for name in TIMED_PHASES if f"{name}_ns" in runs.arrays):
                timed = runs.where(runs[f"{phase}_ns"] > 0)
                for totals, _, seconds in self._by_rank(timed["rank"], timed[f"{phase}_ns"]):
                    totals.phase_seconds[phase] = totals.phase_seconds.get(phase, 0.0) + seconds

    def samples(self, lateness: dict[int, float]) -> Iterator[Sample]:
        """The current value of each series. `lateness` is by rank."""
        job = self._job
        steps = self._steps
        yield Sample(metrics.STEP_DURATION, (job,), steps.seconds, steps.buckets.tolist())
        yield Sample(metrics.FLOWS_SKEWED, (job,), self._skewed_flows)
        for metric, histograms in self._named.items():
            for name, histogram in histograms.items():
                yield Sample(metric, (job, name), histogram.seconds, histogram.buckets.tolist())
        yield from self.totals.samples()
        yield from self._resource_samples(lateness)
        has_phases = self._has_phases
        for rank, totals in self.totals.ranks.items():
            labels = job, str(rank)
            yield Sample(metrics.RANK_STEPS, labels, totals.steps)
            yield Sample(metrics.RANK_STEP_SECONDS, labels, totals.step_seconds)
            if rank in lateness:
                yield Sample(metrics.RANK_LATENESS, labels, lateness[rank])
            if has_phases:
                for phase, seconds in totals.phase_seconds.items():
                    yield Sample(metrics.RANK_PHASE_SECONDS, (*labels, phase), seconds)

    def _resource_samples(self, lateness: dict[int, float]) -> Iterator[Sample]:
        """A job that has no room for all ranks has the latest, and its lowest to compare with."""
        ranks = self.totals.ranks
        chosen = set(ranks)
        if not (self._has_phases and self.has_room_for_resources):
            late = (rank for rank, share in lateness.items() if share >= WARNING_SHARE)
            latest = heapq.nlargest(MAX_LATE_RANKS_WITH_RESOURCES, late, lateness.__getitem__)
            chosen &= {min(ranks, default=0), *latest}
        for rank in chosen:
            values = ranks[rank].resources
            if values is not None:
                yield from resource_metrics.samples(self._job, rank, values)

    def _observe_steps(self, steps: SparseTable) -> None:
        wall_ns = steps["duration_ns"]
        buckets = np.searchsorted(_STEP_BOUNDS_NS, wall_ns)
        self._steps.add(buckets, None, float(wall_ns.sum(dtype=np.float64)) / 1e9)
        for totals, count, seconds in self._by_rank(steps["rank"], wall_ns):
            totals.steps += count
            totals.step_seconds += seconds
        for rank, values in resource_metrics.by_rank(steps):
            known = self.totals.ranks.get(rank)
            if known:
                known.resources = resource_metrics.combine(known.resources, values)

    def _observe_buckets(self, tally: Tally) -> None:
        buckets = tally.buckets
        self._skewed_flows += int(buckets["skewed"][buckets["is_flow"] > 0].sum())
        keys = buckets["name"].astype(np.int64) * 2 + buckets["is_flow"]
        for key, own in rows.positions_by_key(keys).items():
            name, is_flow = divmod(key, 2)
            counts = buckets["count"][own]
            metric = metrics.FLOW_LATENCY if is_flow else metrics.SPAN_DURATION
            histogram = self._histogram(metric, tally.names[name], int(counts.sum()))
            histogram.add(buckets["bucket"][own], counts, float(buckets["seconds"][own].sum()))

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
        return histograms.get(name) or histograms.setdefault(name, _Histogram(metric))

    def _has_room(self, names: int) -> bool:
        return names < MAX_NAMES and self._count_all_histograms() < MAX_HISTOGRAMS

    def _by_rank(
        self, ranks: Array, durations_ns: Array
    ) -> Iterator[tuple[RankTotals, int, float]]:
        """Each rank's totals, with how many of these durations it has, and their sum in seconds."""
        distinct_ranks, index = distinct(ranks.astype(np.int64))
        counts = np.bincount(index).tolist()
        seconds = (np.bincount(index, durations_ns) / 1e9).tolist()
        for rank, count, of_rank in zip(distinct_ranks.tolist(), counts, seconds, strict=True):
            totals = self.totals.rank(rank)
            if totals:
                yield totals, count, of_rank
