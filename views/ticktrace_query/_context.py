"""What a report shows beside its findings: groups, bandwidth, roles, CPUs and MindData."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np

from ticktrace_analysis.model.bandwidth import Bandwidth
from ticktrace_analysis.model.evidence.host_cpu import HostCpu
from ticktrace_analysis.model.evidence.input_queues import slowest_stage
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.evidence.roles import Roles
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import ms


def context_of(model: JobModel) -> dict[str, Any]:
    """Those keys of `report --json`. One whose source of evidence raises is left empty."""
    context: dict[str, Any] = {"cpu_busy_percent": {}, "input_pipelines": []}
    context |= {"groups": [], "bandwidth": [], "bandwidth_by_host": {}, "roles": []}
    guard = model.history.errors.guard_source
    with guard(HostCpu.__name__):
        loads = model.evidence(HostCpu).busy_percent(model.trend)
        context["cpu_busy_percent"] = {host: round(load) for host, load in loads.items()}
    with guard(MindData.__name__):
        ranks = sorted(model.evidence(MindData).pipelines)
        context["input_pipelines"] = [_input_pipeline(model, rank) for rank in ranks]
    with guard("groups"):
        context["groups"] = _groups(model)
    with guard("bandwidth"):
        context["bandwidth"] = _flows(model.bandwidth)
        context["bandwidth_by_host"] = {
            host: round(rate) for host, rate in model.bandwidth.by_host().items()
        }
    with guard(Roles.__name__):
        context["roles"] = _roles(model)
    return context


def _groups(model: JobModel) -> list[dict[str, Any]]:
    """The groups that the steps use. Messages are listed together, under the group they are in."""
    ranks: dict[tuple[str, str, str | None], set[int]] = defaultdict(set)
    for group in model.layout.groups:
        role = model.layout.role(group)
        members = group.members if group.name == group.base_name else ""
        if group.name:
            ranks[group.base_name, members, role.value if role else None].update(group.finished)
    rows = [(sorted(of_group), name, role) for (name, _, role), of_group in ranks.items()]
    rows.sort(key=lambda row: row[:2])
    return [{"name": name, "role": role, "ranks": of_group} for of_group, name, role in rows]


def _flows(bandwidth: Bandwidth) -> list[dict[str, Any]]:
    """Each group's calls of each operation and size, those that block most first."""
    measured = np.flatnonzero(~np.isnan(bandwidth.pace)).tolist()
    flows = sorted(map(bandwidth.describe, measured), key=lambda flow: -flow.blocking_share)
    return [
        {
            "group": flow.group.name,
            "ranks": sorted(flow.group.finished),
            "host_count": len(flow.hosts),
            "collective": flow.operation.name.lower(),
            "bytes": flow.size_bytes,
            "blocking_share": round(flow.blocking_share, 3),
            "bus_bytes_per_second": round(flow.bandwidth),
            "peers_bus_bytes_per_second": flow.peers_bandwidth and round(flow.peers_bandwidth),
            "best_bus_bytes_per_second": flow.best_bandwidth and round(flow.best_bandwidth),
        }
        for flow in flows
    ]


def _roles(model: JobModel) -> list[dict[str, Any]]:
    return [
        {
            "role": process.role,
            "index": process.index,
            "host": process.stream.host,
            "pid": process.stream.pid,
            "runs_model": process.runs_model,
            "tasks": process.tasks.count,
            "mean_task_ms": ms(process.tasks.total_ns / max(process.tasks.count, 1)),
        }
        for process in model.role_processes
    ]


def _input_pipeline(model: JobModel, rank: int) -> dict[str, Any]:
    pipeline = model.evidence(MindData).pipelines[rank]
    queues = model.queues.stats([rank])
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
