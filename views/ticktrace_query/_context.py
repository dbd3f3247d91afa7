"""What a report shows beside its findings: the input queues, the hosts' CPUs and MindData."""

from dataclasses import asdict
from typing import Any

from ticktrace_analysis.model.evidence.host_cpu import HostCpu
from ticktrace_analysis.model.evidence.input_queues import InputQueues, slowest_stage
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.job import JobModel


def context_of(model: JobModel) -> dict[str, Any]:
    """Those keys of `report --json`. One whose source of evidence raises is left empty."""
    context: dict[str, Any] = {"queues": {}, "cpu_busy_percent": {}, "input_pipelines": []}
    guard = model.history.errors.guard_source
    with guard(InputQueues.__name__):
        context["queues"] = _queues(model)
    with guard(HostCpu.__name__):
        loads = model.evidence(HostCpu).busy_percent(model.times)
        context["cpu_busy_percent"] = {host: round(load) for host, load in loads.items()}
    with guard(MindData.__name__):
        ranks = sorted(model.evidence(MindData).pipelines)
        context["input_pipelines"] = [_input_pipeline(model, rank) for rank in ranks]
    return context


def _queues(model: JobModel) -> dict[str, Any]:
    times = model.history.times()
    queues = model.evidence(InputQueues)
    by_name = queues.stats(queues.ranks, times.steps if len(times) else None)
    return {name: asdict(stats) for name, stats in by_name.items()}


def _input_pipeline(model: JobModel, rank: int) -> dict[str, Any]:
    pipeline = model.evidence(MindData).pipelines[rank]
    queues = model.evidence(InputQueues).stats([rank])
    return {
        "rank": rank,
        "queues": {name: asdict(stats) for name, stats in queues.items()},
        "stage": slowest_stage(queues).value if "host" in queues else None,
        "mean_get_ms": pipeline.mean_get_ms,
        "cpu_busy_percent": pipeline.cpu_busy_percent,
        "operators": [
            {"name": each.name, "workers": each.workers, "queue_usage": round(each.usage, 4)}
            for each in pipeline.operators()
        ],
        "bottlenecks": pipeline.bottlenecks(),
    }
