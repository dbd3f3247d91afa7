"""Trainers wait for processes that run no model, and so only serve them data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.data_wait import find_data_episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import NO_CULPRIT, duration, ms


@dataclass(kw_only=True, eq=False)
class SlowDataWorkers(LostTime):
    """Time that is lost to the longest wait for a worker in each step. No rank is at fault."""

    kind = "input_starvation"
    summary_without_blame = "a trainer waits for its data"

    roles: list[str]
    wait_ns: float  # in an average step of the episode

    @property
    def seeks_cause(self) -> bool:
        return False

    def summary(self, job: JobModel) -> str:
        roles = ", ".join(f"`{role}`" for role in self.roles)
        return (
            f"{NO_CULPRIT}: the trainers wait for data from {roles}"
            f" {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return "Start more of those processes, make their tasks cheaper, or let them work ahead."

    def details(self, job: JobModel) -> list[str]:
        return [f"They wait {duration(self.wait_ns)} for it in such a step."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"data_ms": ms(self.wait_ns), "roles": self.roles}


def detect(job: JobModel) -> Iterator[SlowDataWorkers]:
    """Yields the wait, unless a worker runs a model: to wait for that is a part of the job."""
    processes = job.role_processes
    if not len(job.times) or not processes or any(process.runs_model for process in processes):
        return
    lost_ns = job.times.longest("worker_wait")
    episode = find_data_episode(lost_ns, job.times.step_ns, job.is_complete)
    if episode:
        yield SlowDataWorkers(
            episode=episode,
            times=job.times,
            phase="data",
            witnesses=job.times.ranks[:2].tolist(),
            roles=sorted({process.role for process in processes}),
            wait_ns=float(lost_ns[episode.affected].mean()),
        )
