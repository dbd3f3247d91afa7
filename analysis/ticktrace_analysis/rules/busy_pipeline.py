"""MindData's own profile says that the CPU is too busy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.model.evidence.host_cpu import BUSY_PERCENT
from ticktrace_analysis.model.evidence.minddata import MindData
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import FREE_THE_CPU, name_ranks


@dataclass(kw_only=True, eq=False)
class BusyPipeline(Candidate):
    """Ranks whose CPU is busy while their MindData pipeline runs."""

    kind = "cpu_saturation"

    busy_percent: dict[int, int]  # by rank

    @property
    def max_busy_percent(self) -> int:
        return max(self.busy_percent[rank] for rank in self.ranks)

    def summary(self, job: JobModel) -> str:
        return (
            f"the CPU of {name_ranks(self.ranks)} is {self.max_busy_percent}% busy"
            " beside its input pipeline"
        )

    def advice(self, job: JobModel) -> str:
        return FREE_THE_CPU

    def details(self, job: JobModel) -> list[str]:
        return []  # The summary says it all.

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"cpu_busy_percent": self.max_busy_percent}


def detect(job: JobModel) -> Iterator[BusyPipeline]:
    """Yields the ranks whose profile has a busy CPU."""
    pipelines = job.evidence(MindData).pipelines
    loads = {rank: pipeline.cpu_busy_percent or 0 for rank, pipeline in pipelines.items()}
    ranks = sorted(rank for rank, load in loads.items() if load > BUSY_PERCENT)
    if ranks:
        yield BusyPipeline(ranks=ranks, busy_percent=loads)
