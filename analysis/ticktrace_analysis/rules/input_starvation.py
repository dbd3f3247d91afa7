"""Ranks wait for data. The thresholds for queues are those of MindInsight's proposer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate, LostTime
from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.episodes import MIN_STEPS, MIN_STEPS_BEFORE, WARNING_SHARE
from ticktrace_analysis.model.evidence.input_queues import (
    EMPTY_CRITICAL_SHARE,
    EMPTY_WARNING_SHARE,
    InputStage,
    QueueStats,
    slowest_stage,
)
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import duration, ms, name_ranks, subject_and_verb
from ticktrace_schemas.rows import Array

_ADVICE = "Make the input pipeline faster."  # The explain pass says which stage of it, and how.


@dataclass(kw_only=True, eq=False)
class DataWait(LostTime):
    """Most ranks of a stage lose time in their `data` phase."""

    kind = "input_starvation"
    summary_without_blame = "a trainer waits for its data"

    wait_ns: float  # in an average step of the episode

    @property
    def ranks_waiting_for_data(self) -> list[int]:
        return self.ranks

    def excess_ns(self, job: JobModel) -> Array:
        """The wait beyond that of the steps before, or without such steps all of it."""
        data_ns = self.times["data"]
        first = int(self.episode.steps[0])
        if first >= MIN_STEPS_BEFORE:
            data_ns = (data_ns - median(data_ns[max(first - MIN_STEPS, 0) : first], axis=0)).clip(0)
        return self._in_its_steps(data_ns)

    def summary(self, job: JobModel) -> str:
        who = subject_and_verb(self.ranks, "waits", "wait")
        return f"{who} for data {self.episode.share:.0%} of the time {self.when()}"

    def advice(self, job: JobModel) -> str:
        return _ADVICE

    def details(self, job: JobModel) -> list[str]:
        return [f"The wait for data takes {duration(self.wait_ns)} in such a step."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"data_ms": ms(self.wait_ns)}


@dataclass(kw_only=True, eq=False)
class EmptyQueue(Candidate):
    """An input queue is often empty, though the wait is not traced or costs little so far."""

    kind = "input_starvation"
    summary_without_blame = DataWait.summary_without_blame

    name: str
    queue: QueueStats

    @property
    def ranks_waiting_for_data(self) -> list[int]:
        return self.ranks

    def summary(self, job: JobModel) -> str:
        batches = f"{self.queue.empty:,} of {self.queue.total:,} batches"
        summary = f"{batches} found the {self.name} queue empty"
        if len(self.ranks) < len(job.queues.ranks):
            summary += f" on {name_ranks(self.ranks)}"
        return summary

    def advice(self, job: JobModel) -> str:
        return _ADVICE


def detect(job: JobModel) -> Iterator[Candidate]:
    """Yields the wait for data if that is an episode, and else an input queue that runs empty."""
    if "data" not in job.times.used:
        yield from _empty_queue(job)
        return
    wait = job.data_wait
    if wait.episode:
        yield DataWait(
            episode=wait.episode,
            times=job.times,
            ranks=job.times.ranks[wait.ranks].tolist(),
            phase="data",
            wait_ns=wait.lost_ns[wait.episode.affected].mean(),
        )
    elif wait.lost_ns.sum() >= WARNING_SHARE / 2 * job.times.step_ns.sum():
        yield from _empty_queue(job)


def _empty_queue(job: JobModel) -> Iterator[EmptyQueue]:
    times = job.times
    ranks = _ranks_to_judge(job)
    queues = job.queues.stats(ranks, times.steps if len(times) else None)
    name = _emptiest(job, queues)
    if name is None:
        return
    queue = queues[name]
    if queue.total < MIN_STEPS * len(ranks) and not job.attempt.is_imported:
        return
    is_critical = queue.empty_share > EMPTY_CRITICAL_SHARE and "data" not in times.used
    severity = "critical" if is_critical else "warning"
    candidate = EmptyQueue(severity=severity, ranks=ranks, phase="data", name=name, queue=queue)
    if len(times):
        first = int(times.steps[0])
        last = int(times.steps[-1])
        candidate.steps = first, last
        candidate.since_ns = int(times.starts_ns[0])
        candidate.example = max(last - 9, first), last
    yield candidate


def _ranks_to_judge(job: JobModel) -> list[int]:
    """MindData's profiles are judged rank by rank, so that well-fed ranks do not hide the rest."""
    queues = job.queues
    if not job.evidence(MindData).pipelines:
        return queues.ranks
    return [
        rank for rank in queues.ranks if slowest_stage(queues.stats([rank])) != InputStage.TRAINER
    ]


def _emptiest(job: JobModel, queues: dict[str, QueueStats]) -> str | None:
    """The name of the queue that is empty too often, if any is."""
    if not queues:
        return None
    name = max(queues, key=lambda name: queues[name].empty_share)
    if queues[name].empty_share > EMPTY_WARNING_SHARE:
        return name
    # MindInsight warns of a device queue that is ever empty.
    if job.evidence(MindData).pipelines and slowest_stage(queues) == InputStage.TRANSMISSION:
        return "device"
    return None
