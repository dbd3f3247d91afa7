"""Ranks get unequal work. A longer sequence lengthens both passes of its rank, and no other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import NO_CULPRIT, duration, ms
from ticktrace_schemas.rows import Array


@dataclass(kw_only=True, eq=False)
class SequenceImbalance(LostTime):
    """Time that is lost to the rank with the most work in each step."""

    kind = "sequence_imbalance"
    is_mishap = False
    is_of_microbatches = True

    correlation: float  # of a rank's forward and backward times
    beyond_mean_ns: float  # of the longest rank, in an average step

    def excess_ns(self, job: JobModel) -> Array | None:
        return self._in_its_steps(job.unevenness.excess_work_ns) if job.unevenness else None

    def summary(self, job: JobModel) -> str:
        return (
            f"{NO_CULPRIT}: ranks get unequal work in each step, which costs"
            f" {self.episode.share:.0%} of the time {self.when()}; a rank's forward and backward"
            " passes grow together, as with longer sequences"
        )

    def advice(self, job: JobModel) -> str:
        return "Balance the tokens of each step across ranks: pack sequences, or batch by length."

    def details(self, job: JobModel) -> list[str]:
        return [
            f"The busiest rank takes {duration(self.beyond_mean_ns)} longer than the mean.",
            f"Forward and backward times have a correlation of {self.correlation:.2f}.",
        ]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "correlation": round(self.correlation, 2),
            "longest_beyond_mean_ms": ms(self.beyond_mean_ns),
        }


def detect(job: JobModel) -> Iterator[SequenceImbalance]:
    """Yields the imbalance, if both passes vary together and no single fault moves about."""
    uneven = job.unevenness
    if not uneven or not uneven.passes_correlate:
        return
    if not (uneven.work_varies_on_every_rank or uneven.late_ranks_are_random):
        return
    lost_ns = uneven.excess_work_ns.max(axis=1)
    episode = episodes.find(lost_ns, job.times.step_ns, job.is_short_run)
    if episode:
        yield SequenceImbalance(
            episode=episode,
            times=job.times,
            cause=Cause.MORE_WORK,
            phase="forward",
            witnesses=job.times.ranks[:4].tolist(),
            correlation=uneven.correlation,
            beyond_mean_ns=lost_ns[episode.affected].mean(),
        )
