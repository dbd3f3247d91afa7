"""A job's newest steps in a few numbers, for `top` and the dashboards."""

from dataclasses import dataclass

import numpy as np

from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.evidence.input_queues import QueueStats
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_analysis.model.step_times import StepTimes

SECONDS = 15  # a usual scrape interval


@dataclass(frozen=True)
class RecentSteps:
    job: JobModel
    times: StepTimes

    @classmethod
    def of(cls, job: JobModel) -> "RecentSteps":
        """The fewest steps that took `SECONDS`, or all that are kept."""
        count = np.searchsorted(np.cumsum(job.times.step_ns[::-1]), SECONDS * 1e9) + 1
        return cls(job, job.times.during(slice(-count, None)))

    def lateness(self) -> dict[int, float]:
        """By rank, the share of the time that it was behind its peers."""
        late = Lateness(self.times, self.job.peers).late_with_collections
        shares = (late.sum(axis=0) / self.times.step_ns.sum()).clip(0)
        return dict(zip(self.times.ranks.tolist(), shares.tolist(), strict=True))

    def parts_ns(self) -> dict[str, float]:
        """The mean over steps and ranks, of each part that the job has."""
        return {part: float(mean(self.times[part].ravel())) for part in self.job.times.used}

    def queues(self) -> dict[str, QueueStats]:
        return self.job.history.supply.queues(self.times.ranks, self.times.steps)
