"""Ranks are ready to run and get no CPU, under a quota or beside other processes.

That lengthens every part of their steps a little, and their transfers too, which all ranks share.
So it shows in their resource samples sooner than in their lateness.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.arrays import quantile
from ticktrace_analysis.model.episodes import MIN_STEPS_BEFORE, WARNING_SHARE, Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.model.usage import Usage, shares_by_step
from ticktrace_analysis.rules._held_up import find_held_up, typical
from ticktrace_analysis.wording import FREE_THE_CPU, NO_CULPRIT, subject_and_verb
from ticktrace_schemas.resources import SAMPLED
from ticktrace_schemas.rows import Array

_MIN_SAMPLED_NS = 2e9  # In less time, the scheduler may favour some ranks by chance.
_MIN_RATIO = 2  # of a rank's wait for each second that it runs, to that of the others
_STEPS_BEFORE = 100


@dataclass(kw_only=True, eq=False)
class ShortOfCpu(LostTime):
    """All ranks are held up. The explain pass says by what."""

    kind = "cpu_saturation"

    def summary(self, job: JobModel) -> str:
        return f"{NO_CULPRIT}: the ranks wait for a CPU, which costs {self._cost()}"

    def advice(self, job: JobModel) -> str:
        return FREE_THE_CPU

    def _cost(self) -> str:
        return f"{self.episode.share:.0%} of the time {self.when()}"


class SomeShortOfCpu(ShortOfCpu):
    """Some ranks are held up, and hold up the others."""

    kind = "straggler"

    def summary(self, job: JobModel) -> str:
        who = subject_and_verb(self.ranks, "waits", "wait")
        return f"{who} for a CPU, which costs the job {self._cost()}"


def detect(job: JobModel) -> Iterator[ShortOfCpu]:
    """Yields the ranks that are throttled, or else those that wait far longer than the others."""
    times = job.times
    if not (len(times) and SAMPLED in times.layers):
        return
    episode, columns = _throttled(job)
    if not episode:
        episode, columns = _contended(job)
    if episode:
        episode = _by_pace_before(times, episode)
    if not episode or episode.share < WARNING_SHARE:
        return
    are_all = len(columns) == len(times.ranks)
    yield (ShortOfCpu if are_all else SomeShortOfCpu)(
        episode=episode,
        times=times,
        ranks=[] if are_all else times.ranks[columns].tolist(),
        witnesses=(times.ranks[:2] if are_all else np.delete(times.ranks, columns)[:1]).tolist(),
    )


def _throttled(job: JobModel) -> tuple[Episode | None, Array]:
    """A control group that is throttled holds a rank up only while that has something to run."""
    times = job.times
    if "throttled_ns" not in times.layers:
        return None, np.zeros(0, int)
    waits = np.maximum(
        *(shares_by_step(times, name) for name in ("cpu_wait_ns", "threads_cpu_wait_ns"))
    )
    episode, columns = find_held_up(job, np.minimum(shares_by_step(times, "throttled_ns"), waits))
    if not episode:
        return None, columns
    # A rank that runs out of its quota while it waits for the worst would be the next to hold up.
    usage = Usage(times, slice(episode.steps[0], episode.steps[-1] + 1))
    stops = np.nan_to_num(usage.per_second("throttled_periods"))
    return episode, np.union1d(columns, np.flatnonzero(stops > stops.max() / 4))


def _contended(job: JobModel) -> tuple[Episode | None, Array]:
    """Their peers have to wait for them, and more work must not be why they queue more."""
    times = job.times
    if not (times["cpu_wait_ns"] > WARNING_SHARE * times[SAMPLED]).any():
        return None, np.zeros(0, int)
    waits = shares_by_step(times, "cpu_wait_ns")
    episode, columns = find_held_up(job, waits - quantile(waits, 0.25)[:, None])
    others = np.delete(np.arange(len(times.ranks)), columns)
    if not (episode and len(others)):
        return None, columns
    usage = Usage(times, slice(episode.steps[0], episode.steps[-1] + 1))
    for_each_second = usage.share("cpu_wait_ns") / usage.share("cpu_ns").clip(min=1e-3)
    stands_out = typical(for_each_second, columns) >= _MIN_RATIO * typical(for_each_second, others)
    blocked = usage.per_step("wait") / usage.per_step("step")
    is_awaited = typical(blocked, others) - typical(blocked, columns) >= WARNING_SHARE / 2
    has_lasted = typical(usage.sampled_ns, columns) >= _MIN_SAMPLED_NS
    return episode if stands_out and is_awaited and has_lasted else None, columns


def _by_pace_before(times: StepTimes, episode: Episode) -> Episode:
    """Where earlier steps show the job without the fault, it costs what a step has grown by."""
    first = int(episode.steps[0])
    if first < MIN_STEPS_BEFORE:
        return episode
    step_ns = times.step_ns[episode.affected]
    before_ns = np.median(times.step_ns[max(first - _STEPS_BEFORE, 0) : first])
    lost_ns = float((step_ns - before_ns).sum())
    return replace(episode, lost_ns=lost_ns, share=lost_ns / float(step_ns.sum()))
