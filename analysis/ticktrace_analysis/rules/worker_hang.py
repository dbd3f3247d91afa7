"""A hang in which trainers wait for processes that do not train."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace._shared import frames
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.evidence.roles import RoleProcess
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops import observations
from ticktrace_analysis.model.stops.observations import StackSample
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import NO_CULPRIT, seconds, subject_and_verb


@dataclass(kw_only=True, eq=False)
class HangOnWorker(Standstill):
    """Ranks that stand in a wait for a worker. None of them is at fault."""

    trainers: list[int]  # that wait
    worker: RoleProcess | None  # that is stuck in a task

    @property
    def _stack(self) -> list[str]:
        spans = self.worker.stream.open_spans if self.worker else []
        return observations.find(StackSample, spans).stack

    def summary(self, job: JobModel) -> str:
        if self.worker:
            site = f", at {frames.call_site(self._stack)}" if self._stack else ""
            return (
                f"{self.worker} has been stuck in a task for {seconds(self.worker.idle_ns)}{site};"
                f" {subject_and_verb(self.trainers, 'waits', 'wait')} for it"
            )
        return (
            f"{NO_CULPRIT}: {subject_and_verb(self.trainers, 'has', 'have')} waited for a worker"
            f" for {seconds(self.timed.idle_ns)}, and no traced worker is in a task"
        )

    def advice(self, job: JobModel) -> str:
        if self.worker:
            return "Look at what that task does there that the others do not."
        return "Check that the workers are alive, and that each has been given its task."

    def details(self, job: JobModel) -> list[str]:
        worker = self.worker
        process = [f"The worker is process {worker.stream.pid}."] if worker else []
        return self.time_details(job) + process

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job)
        if self.worker:
            worker = self.worker
            evidence |= {"role": worker.role, "index": worker.index, "pid": worker.stream.pid}
            evidence |= {"call_site": frames.call_site(self._stack), "worker_stack": self._stack}
        return evidence


def detect(job: JobModel) -> Iterator[HangOnWorker]:
    """Yields the hang, unless no worker is stuck and some are at work, or training is over."""
    limit_ns = job.hang_limit_ns
    states = job.rank_states.values()
    waiting = [
        state.rank
        for state in states
        if state.may_be_idle_for(limit_ns) and not state.stream.has_ended
        if state.waits_for_worker and state.is_stuck_for(limit_ns)
    ]
    if not waiting:
        return
    alive = [process for process in job.role_processes if not process.stream.has_ended]
    stuck = [process for process in alive if process.is_in_task and process.idle_ns > limit_ns]
    is_any_at_work = any(process.idle_ns <= limit_ns for process in alive)
    if not stuck and (is_any_at_work or any(state.stream.has_ended for state in states)):
        return
    worker = max(stuck, key=lambda process: process.idle_ns, default=None)
    first = job.rank_states[waiting[0]]
    yield HangOnWorker(
        culprit=first,
        timed=first,
        hosts=[worker.stream.host] if worker else [],
        process=str(worker or ""),
        witnesses=sorted({first.rank, worker.stream.rank}) if worker else waiting[:1],
        trainers=waiting,
        cause=Cause.STUCK_IN_CODE if worker else Cause.UNKNOWN,
        worker=worker,
    )
