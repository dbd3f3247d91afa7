"""Ranks are ready to run and get no CPU, under a quota or beside other processes.

That lengthens every part of their steps a little, and their transfers too, which all ranks share.
So it shows in their resource samples sooner than in their lateness.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ticktrace_analysis.model.arrays import quantile
from ticktrace_analysis.model.episodes import (
    CRITICAL_SHARE,
    MIN_STEPS_BEFORE,
    WARNING_SHARE,
    Episode,
)
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import PAUSES, StepTimes
from ticktrace_analysis.model.usage import shares_by_step
from ticktrace_analysis.rules._held_up import HeldUp, LackOfCpu, find_held_up, typical
from ticktrace_analysis.wording import FREE_THE_CPU, NO_CULPRIT, subject_and_verb
from ticktrace_schemas.resources import SAMPLED
from ticktrace_schemas.rows import Array

_MIN_SAMPLED_NS = 2e9  # In less time, the scheduler may favour some ranks by chance.
_MIN_RATIO = 2  # of a rank's wait for each second that it runs, to that of the others
_MIN_RATIO_IN_TRANSFERS = 4
_STEPS_BEFORE = 100


@dataclass(kw_only=True, eq=False)
class ShortOfCpu(LackOfCpu):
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
    held_up = _throttled(job) or _contended(job)
    if not held_up:
        return
    episode = _by_pace_before(times, held_up.episode)
    if episode.share < WARNING_SHARE:
        return
    columns = held_up.columns
    are_all = len(columns) == len(times.ranks)
    yield (ShortOfCpu if are_all else SomeShortOfCpu)(
        episode=episode,
        times=times,
        ranks=[] if are_all else times.ranks[columns].tolist(),
        witnesses=(times.ranks[:2] if are_all else np.delete(times.ranks, columns)[:1]).tolist(),
        lost_by_step_ns=held_up.lost_ns,
    )


def _throttled(job: JobModel) -> HeldUp | None:
    """The kernel sums that time over CPUs, and counts it whatever the rank had to run.

    The rank loses it only while its steps' thread queues, or waits for other threads that do.
    """
    times = job.times
    if "throttled_ns" not in times.layers:
        return None
    own_wait = shares_by_step(times, "cpu_wait_ns")
    all_waits = np.maximum(own_wait, shares_by_step(times, "threads_cpu_wait_ns"))
    could_lose = np.minimum(all_waits, own_wait + _share_in(times, ("wait", "transfer")))
    held_up = find_held_up(job, np.minimum(shares_by_step(times, "throttled_ns"), could_lose))
    if not held_up:
        return None
    # A rank that runs out of its quota while it waits for the worst would be the next to hold up.
    stops = np.nan_to_num(held_up.usage.per_second("throttled_periods"))
    columns = np.union1d(held_up.columns, np.flatnonzero(stops > stops.max() / 4))
    return held_up._replace(columns=columns)


def _contended(job: JobModel) -> HeldUp | None:
    """The steps' thread waits, and so do the threads that transfer for it."""
    times = job.times
    waits_ns = np.fmax(times["cpu_wait_ns"], times["threads_cpu_wait_ns"])
    if not (waits_ns > WARNING_SHARE * times[SAMPLED]).any():
        return None
    own_wait = shares_by_step(times, "cpu_wait_ns")
    others_wait = (shares_by_step(times, "threads_cpu_wait_ns") - own_wait).clip(min=0)
    own_excess, others_excess = (
        waits - quantile(waits, 0.25)[:, None] for waits in (own_wait, others_wait)
    )
    of_transfers = _share_in(times, ("transfer",)) * others_excess / others_wait.clip(min=1e-3)
    lost_shares = own_excess + np.minimum(others_excess, of_transfers).clip(min=0)
    held_up = find_held_up(job, lost_shares)
    if held_up:  # What other ranks have waited by chance must not date it.
        held_up = find_held_up(job, lost_shares * np.isin(range(len(times.ranks)), held_up.columns))
    return held_up if held_up and _stand_out(job, held_up) else None


def _stand_out(job: JobModel, held_up: HeldUp) -> bool:
    """Their peers have to wait for them, and more work must not be why they queue more."""
    usage = held_up.usage
    columns = held_up.columns
    others = np.delete(np.arange(len(job.times.ranks)), columns)
    if not len(others) or typical(usage.sampled_ns, columns) < _MIN_SAMPLED_NS:
        return False
    own_wait = usage.share("cpu_wait_ns")
    all_waits = np.fmax(own_wait, usage.share("threads_cpu_wait_ns"))
    in_pauses = usage.per_step(*PAUSES) / usage.per_step("step")
    if typical(all_waits - in_pauses, columns) <= typical(all_waits, others):
        return False  # They may have waited only while they compiled, saved or evaluated.
    for_each_second = all_waits / usage.share("cpu_ns").clip(min=1e-3)
    queueing = typical(for_each_second, columns)
    # Ranks that share a core with each other queue a little more than one that has its own.
    is_long = queueing >= _MIN_RATIO or typical(own_wait, columns) >= CRITICAL_SHARE
    others_queueing = typical(for_each_second, others)
    blocked = usage.per_step("wait") / usage.per_step("step")
    others_blocked = typical(blocked, others) - typical(blocked, columns)
    is_awaited = others_blocked >= WARNING_SHARE / 4
    # Without a device, threads move the bytes. Their delay is in the transfer, on all ranks alike.
    delays_transfers = (
        not job.history.uses_device
        and others_blocked >= 0
        and queueing >= _MIN_RATIO_IN_TRANSFERS * others_queueing
    )
    return is_long and queueing >= _MIN_RATIO * others_queueing and (is_awaited or delays_transfers)


def _share_in(times: StepTimes, parts: tuple[str, ...]) -> Array:
    """By step and rank, the share of the step that these parts take."""
    return np.asarray(np.nan_to_num(times.total(parts) / times["step"].clip(min=1)))


def _by_pace_before(times: StepTimes, episode: Episode) -> Episode:
    """Where earlier steps show the job without the fault, it costs what a step has grown by."""
    first = int(episode.steps[0])
    if first < MIN_STEPS_BEFORE:
        return episode
    step_ns = times.step_ns[episode.affected]
    before_ns = np.median(times.step_ns[max(first - _STEPS_BEFORE, 0) : first])
    lost_ns = float((step_ns - before_ns).sum())
    return replace(episode, lost_ns=lost_ns, share=lost_ns / float(step_ns.sum()))
