"""Ranks get less CPU than they ask for, which need make none of them later than the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import WARNING_SHARE, Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.usage import Usage, shares_by_step
from ticktrace_analysis.wording import RAISE_THE_QUOTA, name_hosts, name_ranks
from ticktrace_schemas.rows import Array

# Of one rank. Its communication's threads alone never make so many, however busy the host is.
_MIN_WAITING_THREADS = 2.5


@dataclass(kw_only=True, eq=False)
class TooManyThreads(LostTime):
    """The ranks of these hosts have far more threads at work than there are cores."""

    kind = "cpu_saturation"

    busy_threads: float  # of a rank: running, or ready to
    running_threads: float
    cpus: int

    def summary(self, job: JobModel) -> str:
        has = "has" if len(self.hosts) == 1 else "have"
        return (
            f"{name_hosts(self.hosts)} {has} far more busy threads than cores: a rank has"
            f" {self.busy_threads:.0f}, on {self.cpus} cores, which costs"
            f" {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Lower `OMP_NUM_THREADS` or `torch.set_num_threads`, so that the threads of all of a"
            " host's ranks fit its cores. The host is not at fault."
        )

    def details(self, job: JobModel) -> list[str]:
        return [f"On average {self.running_threads:.1f} of them run, and the rest wait for a CPU."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "busy_threads": round(self.busy_threads, 1),
            "running_threads": round(self.running_threads, 1),
            "cpus": self.cpus,
        }


@dataclass(kw_only=True, eq=False)
class OverQuota(LostTime):
    """These ranks are stopped again and again, as they have used up their CPU quota."""

    kind = "cpu_saturation"

    throttled_share: float
    quota_cores: float

    def summary(self, job: JobModel) -> str:
        return (
            f"a CPU quota of {self.quota_cores:g} cores holds up {name_ranks(self.ranks)}, which"
            f" costs {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return RAISE_THE_QUOTA

    def details(self, job: JobModel) -> list[str]:
        return [f"The control group was throttled for {self.throttled_share:.0%} of the time."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "throttled_share": round(self.throttled_share, 3),
            "cpu_quota_cores": self.quota_cores,
        }


def detect(job: JobModel) -> Iterator[LostTime]:
    """Yields the ranks that are throttled, and the hosts whose threads crowd each other out."""
    if len(job.times):
        yield from _over_quota(job)
        yield from _too_many_threads(job)


def _over_quota(job: JobModel) -> Iterator[OverQuota]:
    times = job.times
    if "throttled_ns" not in times.layers:
        return
    # A loader's workers may be throttled while the step goes on, on a device or in a wait.
    lost_shares = np.minimum(
        shares_by_step(times, "throttled_ns"), shares_by_step(times, "cpu_wait_ns")
    )
    episode, columns = _find(job, lost_shares)
    if episode:
        usage = Usage(times, slice(episode.steps[0], episode.steps[-1] + 1))
        yield OverQuota(
            episode=episode,
            times=times,
            cause=Cause.CPU_THROTTLED,
            ranks=times.ranks[columns].tolist(),
            witnesses=np.delete(times.ranks, columns)[:1].tolist(),
            throttled_share=min(_typical(usage.share("throttled_ns"), columns), 1),
            quota_cores=_typical(usage.level("cpu_quota_millicores"), columns) / 1000,
        )


def _too_many_threads(job: JobModel) -> Iterator[TooManyThreads]:
    times = job.times
    if not (times["threads_cpu_wait_ns"] > _MIN_WAITING_THREADS * times["sampled_ns"]).any():
        return
    waiting = shares_by_step(times, "threads_cpu_wait_ns")
    running = shares_by_step(times, "cpu_ns")
    is_crowded = (waiting >= _MIN_WAITING_THREADS) & (waiting >= 2 * running)
    is_crowded &= shares_by_step(times, "throttled_ns") < WARNING_SHARE
    episode, columns = _find(job, shares_by_step(times, "cpu_wait_ns") * is_crowded)
    if not episode:
        return
    usage = Usage(times, slice(episode.steps[0], episode.steps[-1] + 1))
    hosts = job.hosts_of(times.ranks[columns].tolist())
    ranks = job.ranks_on(hosts)
    yield TooManyThreads(
        episode=episode,
        times=times,
        cause=Cause.CPU_CONTENTION,
        ranks=ranks if len(ranks) < len(job.hosts) else [],
        hosts=hosts,
        witnesses=times.ranks[:2].tolist(),
        busy_threads=_typical(usage.share("cpu_ns", "threads_cpu_wait_ns"), columns),
        running_threads=_typical(usage.share("cpu_ns"), columns),
        cpus=int(_typical(usage.level("cpus"), columns)),
    )


def _find(job: JobModel, lost_shares: Array) -> tuple[Episode | None, Array]:
    """The episode of whichever rank loses most, and the columns that lose at least half as much."""
    step_ns = job.times.step_ns
    lost_ns = lost_shares.max(axis=1).clip(max=1) * step_ns
    episode = episodes.find_lasting(lost_ns, step_ns, job.is_short_run)
    by_rank = lost_shares[episode.steps if episode else slice(None)].mean(axis=0)
    return episode, np.flatnonzero(by_rank >= by_rank.max() / 2)


def _typical(by_rank: Array, columns: Array) -> float:
    return float(np.median(np.nan_to_num(by_rank[columns])))
