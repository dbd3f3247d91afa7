"""The ranks of a host have far more threads at work than it has cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.episodes import WARNING_SHARE
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.usage import shares_by_step
from ticktrace_analysis.rules._held_up import LackOfCpu, find_held_up, typical
from ticktrace_analysis.wording import name_hosts

# Of one rank. Its communication's threads alone never make so many, however busy the host is.
_MIN_WAITING_THREADS = 2.5


@dataclass(kw_only=True, eq=False)
class TooManyThreads(LackOfCpu):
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


def detect(job: JobModel) -> Iterator[TooManyThreads]:
    """Yields the hosts whose ranks have threads that mostly wait, and not for a quota."""
    times = job.times
    if not (times["threads_cpu_wait_ns"] > _MIN_WAITING_THREADS * times["sampled_ns"]).any():
        return
    waiting = shares_by_step(times, "threads_cpu_wait_ns")
    running = shares_by_step(times, "cpu_ns")
    is_crowded = (waiting >= _MIN_WAITING_THREADS) & (waiting >= 2 * running)
    is_crowded &= shares_by_step(times, "throttled_ns") < WARNING_SHARE
    held_up = find_held_up(job, shares_by_step(times, "cpu_wait_ns") * is_crowded)
    if not held_up:
        return
    episode, lost_ns, columns, usage = held_up
    hosts = job.hosts_of(times.ranks[columns].tolist())
    ranks = job.ranks_on(hosts)
    yield TooManyThreads(
        episode=episode,
        times=times,
        cause=Cause.CPU_CONTENTION,
        ranks=ranks if len(ranks) < len(job.hosts) else [],
        hosts=hosts,
        witnesses=times.ranks[:2].tolist(),
        lost_by_step_ns=lost_ns,
        busy_threads=typical(usage.share("cpu_ns", "threads_cpu_wait_ns"), columns),
        running_threads=typical(usage.share("cpu_ns"), columns),
        cpus=int(typical(usage.level("cpus"), columns)),
    )
