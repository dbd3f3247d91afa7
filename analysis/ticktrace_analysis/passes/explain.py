"""The explain pass: reads a candidate's cause from the evidence. So far, why batches are late."""

from dataclasses import asdict, dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate, LostTime
from ticktrace_analysis.model.evidence.host_cpu import BUSY_PERCENT, HostCpu
from ticktrace_analysis.model.evidence.input_queues import (
    InputStage,
    QueueStats,
    slowest_stage,
)
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import Array

_ADD_WORKERS = (
    "Give the loader more workers (`num_workers`, `num_parallel_workers`), and keep them between"
    " epochs. If that changes nothing, its storage is slow."
)
_CPU_IS_SATURATED = (
    "The CPU is already saturated, so more workers will not help: make each sample cheaper, prepare"
    " the data beforehand, or get more cores."
)
_SLOW_TRANSMISSION = (
    "Batches are ready on the host and late on the device: make them smaller, use pinned memory,"
    " and copy them ahead of time."
)
_SLOW_TRAINER = (
    "Batches are ready, and taking one is slow: hand over a few large tensors rather than many"
    " objects, and move work from the training process into the workers."
)


@dataclass(frozen=True)
class SlowInput:
    """The stage of the input pipeline that keeps ranks waiting, and what shows it."""

    stage: InputStage
    queues: dict[str, QueueStats]
    cpu_busy_percent: int | None
    bottlenecks: list[str]  # MindData's operators

    def advice(self) -> str:
        """What to do for this stage."""
        if self.stage == InputStage.TRANSMISSION:
            return _SLOW_TRANSMISSION
        if self.stage == InputStage.TRAINER:
            return _SLOW_TRAINER
        is_saturated = (self.cpu_busy_percent or 0) > BUSY_PERCENT
        advice = _CPU_IS_SATURATED if is_saturated else _ADD_WORKERS
        if self.bottlenecks:
            return f"The pipeline is held up by {', '.join(self.bottlenecks)}. {advice}"
        return advice

    def details(self) -> list[str]:
        """How often each queue was empty, the stage that follows from that, and the CPU's load."""
        details = [
            f"The {name} queue was empty for {queue.empty:,} of {queue.total:,} batches, and full"
            f" for {queue.full:,}."
            for name, queue in self.queues.items()
        ]
        details.append(f"The slow stage is {self.stage.value}.")
        if self.cpu_busy_percent is not None:
            details.append(f"The CPU was {self.cpu_busy_percent}% busy.")
        return details

    def evidence(self) -> dict[str, Any]:
        """Each queue's counts, the stage, and what is known of the CPU and the operators."""
        evidence: dict[str, Any] = {
            f"{name}_queue": asdict(queue) for name, queue in self.queues.items()
        }
        evidence["stage"] = self.stage.value
        if self.cpu_busy_percent is not None:
            evidence["cpu_busy_percent"] = self.cpu_busy_percent
        if self.bottlenecks:
            evidence["bottleneck"] = ", ".join(self.bottlenecks)
        return evidence


def add_cause(job: JobModel, candidate: Candidate) -> None:
    """Sets the candidate's `explanation`, if the evidence has one."""
    if candidate.ranks_waiting_for_data:
        steps = candidate.episode.steps if isinstance(candidate, LostTime) else None
        candidate.explanation = _slow_input(job, candidate.ranks_waiting_for_data, steps)


def _slow_input(job: JobModel, ranks: list[int], steps: Array | None) -> SlowInput:
    """Looks into these ranks' input, during these indexes of `job.times` or else throughout."""
    places = None if steps is None else job.times.steps[steps]
    queues = job.queues.stats(ranks, places)
    stage = slowest_stage(queues)
    pipelines = [each for rank, each in job.evidence(MindData).pipelines.items() if rank in ranks]

    hosts = set(job.hosts_of(ranks))
    host_loads = job.evidence(HostCpu).busy_percent(job.times, steps)
    loads = [load for host, load in host_loads.items() if host in hosts]
    if not loads:
        pipeline_loads = (pipeline.cpu_busy_percent for pipeline in pipelines)
        loads = [load for load in pipeline_loads if load is not None]

    bottlenecks = []
    if stage == InputStage.PROCESSING:
        names = (name for pipeline in pipelines for name in pipeline.bottlenecks())
        bottlenecks = list(dict.fromkeys(names))
    return SlowInput(stage, queues, round(max(loads)) if loads else None, bottlenecks)
