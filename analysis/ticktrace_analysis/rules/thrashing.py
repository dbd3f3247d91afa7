"""All ranks keep reading back pages that the kernel has just taken from them.

If they have from the start, no rank is late and the job has not slowed, so only this finds it.
"""

from collections.abc import Iterator

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.usage import shares_by_step
from ticktrace_analysis.wording import NO_CULPRIT

_MIN_FAULTS_PER_SECOND = 200
_MIN_WAIT_NS = 3e9  # of all ranks together. A wait is seen only in the moment of a sample.


class Thrashing(LostTime):
    """Its cost is the mean rank's wait for storage. The faults take CPU time too."""

    kind = "slowdown"

    def summary(self, job: JobModel) -> str:
        return (
            f"{NO_CULPRIT}: the ranks wait for pages of their memory, which costs at least"
            f" {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return "Give the ranks more memory."

    def details(self, job: JobModel) -> list[str]:
        return []


def detect(job: JobModel) -> Iterator[Thrashing]:
    """Yields the steps in which every rank has major faults for pages that were reclaimed."""
    times = job.times
    if not len(times) or "refaults" not in times.layers:
        return
    rates = np.minimum(shares_by_step(times, "refaults"), shares_by_step(times, "major_faults"))
    is_thrashing = rates.min(axis=1) * 1e9 >= _MIN_FAULTS_PER_SECOND
    wait_ns = float(np.nansum(times["disk_wait_ns"][is_thrashing]))
    if wait_ns < _MIN_WAIT_NS:
        return
    share = wait_ns / float(np.nansum(times["sampled_ns"][is_thrashing]))
    lost_ns = share * times.step_ns * is_thrashing
    episode = episodes.find_lasting(lost_ns, times.step_ns, job.is_short_run)
    if episode:
        yield Thrashing(episode=episode, times=times, witnesses=times.ranks[:2].tolist())
