"""A host's CPU is too busy.

A job that computes on the CPU is meant to fill it. So there, a busy CPU counts only if the job
slowed when it became busy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.model.evidence.host_cpu import BUSY_PERCENT, HostCpu
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.pace import PaceChange
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.rules._slower import SlowerSteps
from ticktrace_analysis.wording import FREE_THE_CPU, name_hosts
from ticktrace_schemas.rows import Array

_MIN_SAMPLES = 3


@dataclass(kw_only=True, eq=False)
class SaturatedSlowdown(SlowerSteps):
    """The job slowed when these hosts' CPUs became busy."""

    kind = "cpu_saturation"

    busy_percent: int  # of the busiest

    def summary(self, job: JobModel) -> str:
        return f"{_is_busy(self.hosts, self.busy_percent)}: {self.effect()}"

    def advice(self, job: JobModel) -> str:
        return FREE_THE_CPU

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return super().evidence(job) | {"cpu_busy_percent": self.busy_percent}


@dataclass(kw_only=True, eq=False)
class BusyHosts(Candidate):
    """These hosts' CPUs are busy throughout a job that computes on devices."""

    kind = "cpu_saturation"

    busy_percent: int  # of the busiest

    def summary(self, job: JobModel) -> str:
        return f"{_is_busy(self.hosts, self.busy_percent)}: it may hold up kernel launches"

    def advice(self, job: JobModel) -> str:
        return FREE_THE_CPU

    def details(self, job: JobModel) -> list[str]:
        return []  # The summary says it all.

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"cpu_busy_percent": self.busy_percent}


def _is_busy(hosts: list[str], percent: int) -> str:
    return f"the CPU of {name_hosts(hosts)} is {percent}% busy"


def detect(job: JobModel) -> Iterator[Candidate]:
    """Yields the hosts that became busy as the job slowed, and those that are busy throughout."""
    if not len(job.times):
        return
    for change in job.pace_changes:
        yield from _saturated_slowdown(job, change)
    if job.history.uses_device:
        yield from _busy_throughout(job)


def _saturated_slowdown(job: JobModel, change: PaceChange) -> Iterator[SaturatedSlowdown]:
    busy = _busy_hosts(job, change.times, change.episode.steps)
    before = job.evidence(HostCpu).busy_percent(change.times, np.arange(change.episode.steps[0]))
    if all(before.get(host, 0) > BUSY_PERCENT for host in busy):
        return
    yield SaturatedSlowdown.of(
        job,
        change,
        hosts=sorted(busy),
        ranks=job.ranks_on(busy),
        busy_percent=max(busy.values()),
    )


def _busy_throughout(job: JobModel) -> Iterator[BusyHosts]:
    busy = _busy_hosts(job, job.times, None)
    if not busy:
        return
    last = int(job.times.steps[-1])
    yield BusyHosts(
        hosts=sorted(busy),
        ranks=job.ranks_on(busy),
        steps=(int(job.times.steps[0]), last),
        since_ns=int(job.times.starts_ns[0]),
        example=(max(last - 9, 0), last),
        busy_percent=max(busy.values()),
    )


def _busy_hosts(job: JobModel, times: StepTimes, steps: Array | None) -> dict[str, int]:
    loads = job.evidence(HostCpu).busy_percent(times, steps, _MIN_SAMPLES)
    return {host: round(load) for host, load in loads.items() if round(load) > BUSY_PERCENT}
