"""Why batches are late, by the loader's own figures."""

from dataclasses import asdict, dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Suspicion
from ticktrace_analysis.model.evidence.host_cpu import BUSY_PERCENT, HostCpu
from ticktrace_analysis.model.evidence.input_queues import (
    InputStage,
    QueueStats,
    slowest_stage,
)
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import counted, duration, ms
from ticktrace_schemas.rows import Array

_ADD_WORKERS = (
    "Give the loader more workers (`num_workers`, `num_parallel_workers`), or make each sample"
    " cheaper. If that changes nothing, its storage is slow."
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

    @property
    def cause(self) -> Cause:
        """The loader is at fault only if batches are not ready."""
        return Cause.LOADER_TOO_SLOW if self.stage == InputStage.PROCESSING else Cause.UNKNOWN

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


@dataclass(frozen=True)
class Restarts:
    """The loader starts its workers anew for each pass over the data."""

    cause = Cause.LOADER_RESTART

    starts: int  # of one rank
    start_ns: float  # the mean

    def advice(self) -> str:
        return "Keep the workers between epochs: give the `DataLoader` `persistent_workers=True`."

    def details(self) -> list[str]:
        return [
            f"The time goes to the first batch of each epoch: the loader started its workers"
            f" {counted(self.starts, 'time')}, which took {duration(self.start_ns)} each."
        ]

    def evidence(self) -> dict[str, Any]:
        return {"loader_starts": self.starts, "loader_start_ms": ms(self.start_ns)}


def restarts(suspicion: Suspicion) -> Restarts | None:
    """Most of the wait for data has to be for workers that are starting."""
    if not suspicion.is_in_data:
        return None

    def in_a_step(name: str) -> float:
        return float(suspicion.during.per_step(name)[suspicion.suspects].mean())

    starts = in_a_step("loader_starts")
    start_ns = in_a_step("loader_start_ns")
    if not starts or start_ns < in_a_step("data") / 2:
        return None
    return Restarts(max(round(starts * suspicion.step_count), 1), start_ns / starts)


def slow_input(job: JobModel, ranks: list[int], steps: Array | None) -> SlowInput:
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
