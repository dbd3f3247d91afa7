"""A process that does not train takes longer for its tasks than the others of its role."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import Episode
from ticktrace_analysis.model.evidence.roles import RoleProcess
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.wording import ms, subject_and_verb
from ticktrace_schemas.rows import Array

_MIN_RATIO = 1.2  # of its time for a task to its peers'
_MIN_TASKS = 3
_MIN_STANDARD_ERRORS = 5  # Tasks differ in length by chance, as generated texts do.
_MAX_FINDINGS = 8  # for one role


@dataclass(kw_only=True, eq=False)
class SlowWorker(LostTime):
    """A process that keeps trainers waiting for longer than its peers do."""

    kind = "straggler"

    worker: RoleProcess
    task_ns: float  # the mean, during the episode
    peers_task_ns: float
    waiting: list[int]

    def summary(self, job: JobModel) -> str:
        return (
            f"{self.worker} takes {_in_words(self.task_ns)} for a task against"
            f" {_in_words(self.peers_task_ns)} on its peers;"
            f" {subject_and_verb(self.waiting, 'waits', 'wait')} for it"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Check whether it gets longer tasks than its peers. If not, check its device for"
            " throttling and errors, and its host for other load."
        )

    def details(self, job: JobModel) -> list[str]:
        return [f"Its process id is {self.worker.stream.pid}."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "role": self.worker.role,
            "index": self.worker.index,
            "pid": self.worker.stream.pid,
            "task_ms": ms(self.task_ns),
            "peers_task_ms": ms(self.peers_task_ns),
        }


def _in_words(ns: float) -> str:
    return f"{ns / 1e6:,.{0 if ns >= 10e6 else 1}f} ms"


class _TasksBySteps:
    """The tasks of one role's processes, by the step in which they end and by process."""

    def __init__(self, times: StepTimes, processes: list[RoleProcess]) -> None:
        edges_ns = np.r_[times.starts_ns, times.starts_ns[-1] + int(times.wall_ns[-1])]
        self.counts = np.zeros((len(times), len(processes)))
        sums_ns = np.zeros_like(self.counts)
        for column, process in enumerate(processes):
            tasks = process.tasks
            steps = np.searchsorted(edges_ns, tasks.ends_ns) - 1
            inside = (steps >= 0) & (steps < len(times))
            self.counts[:, column] = np.bincount(steps[inside], minlength=len(times))
            sums_ns[:, column] = np.bincount(steps[inside], tasks.durations_ns[inside], len(times))
        # NaN where a process ends no task.
        self.mean_ns = sums_ns / np.where(self.counts > 0, self.counts, np.nan)

        # A task may last for several steps, in which the one before it stands for it.
        rows = np.where(self.counts > 0, np.arange(len(times))[:, None], 0)
        latest_ns = np.take_along_axis(self.mean_ns, np.maximum.accumulate(rows), axis=0)
        beyond_ns = np.nan_to_num(latest_ns - median(latest_ns)[:, None])
        self.excess_ns = beyond_ns * self.counts.clip(min=1)


def detect(job: JobModel) -> Iterator[SlowWorker]:
    """Yields the slowest processes of each role, as far as trainers wait for them."""
    if not len(job.times) or not job.role_processes:
        return
    for _, of_role in groupby(job.role_processes, key=lambda process: process.role):
        slow = sorted(_slow_among(job, list(of_role)), key=lambda each: -each.episode.lost_ns)
        yield from slow[:_MAX_FINDINGS]


def _slow_among(job: JobModel, processes: list[RoleProcess]) -> Iterator[SlowWorker]:
    times = job.times
    tasks = _TasksBySteps(times, processes)
    lost_ns = np.minimum(tasks.excess_ns, times.longest("worker_wait")[:, None])
    is_late = episodes.lost_shares(lost_ns.T, times.step_ns) >= episodes.WARNING_SHARE
    for column in np.flatnonzero(is_late.any(axis=1)).tolist():
        episode = episodes.find(lost_ns[:, column], times.step_ns, job.is_short_run)
        if not episode:
            continue
        own_ns = tasks.mean_ns[episode.steps, column]
        has_task = ~np.isnan(own_ns)
        peers_ns = median(np.delete(tasks.mean_ns[episode.steps], column, axis=1))
        if not _stands_out(own_ns[has_task], peers_ns[~np.isnan(peers_ns)]):
            continue
        worker = processes[column]
        waiting = _waiting_ranks(times, episode)
        yield SlowWorker(
            episode=episode,
            times=times,
            hosts=[worker.stream.host],
            process=str(worker),
            phase="task",
            witnesses=sorted({waiting[0], worker.stream.rank}),
            worker=worker,
            task_ns=float(mean(own_ns)),
            peers_task_ns=float(mean(peers_ns)),
            waiting=waiting,
        )


def _stands_out(own_ns: Array, peers_ns: Array) -> bool:
    """Whether a process's times are longer than its peers' by far more than chance would make."""
    if min(len(own_ns), len(peers_ns)) < _MIN_TASKS:
        return False
    error_ns = np.sqrt(own_ns.var(ddof=1) / len(own_ns) + peers_ns.var(ddof=1) / len(peers_ns))
    is_significant = own_ns.mean() - peers_ns.mean() > _MIN_STANDARD_ERRORS * error_ns
    return bool(is_significant and own_ns.mean() >= _MIN_RATIO * peers_ns.mean())


def _waiting_ranks(times: StepTimes, episode: Episode) -> list[int]:
    by_rank = mean(times["worker_wait"][episode.affected], axis=0)
    ranks: list[int] = times.ranks[by_rank >= by_rank.max() / 2].tolist()
    return ranks
