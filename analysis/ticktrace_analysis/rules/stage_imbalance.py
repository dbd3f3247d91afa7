"""A pipeline goes at the pace of its heaviest stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import COMPUTE
from ticktrace_analysis.wording import ms, name_ranks
from ticktrace_schemas.rows import Array

_NEARLY_HEAVIEST = 0.75  # A stage with this share of the heaviest's excess is named with it.


@dataclass(kw_only=True, eq=False)
class StageImbalance(LostTime):
    """The stages of a pipeline that compute for longer than the others."""

    kind = "stage_imbalance"
    is_mishap = False

    stages: int
    heavy_ns: float  # in a usual step
    light_ns: float

    def excess_ns(self, job: JobModel) -> Array:
        """Layers would move to the other stages. A rank that is held up would only be quicker."""
        by_stage_ns = _compute_by_stage_ns(job)
        is_held_up = bool(self.explanations)
        even_ns = median(by_stage_ns, axis=0) if is_held_up else mean(by_stage_ns, axis=0)
        excess_ns = np.zeros_like(self.times["step"])
        for stage, stage_ns in zip(job.stages, by_stage_ns, strict=True):
            excess_ns[:, stage] = (stage_ns - even_ns)[:, None]
        return self._in_its_steps(excess_ns, self.ranks if is_held_up else None)

    def summary(self, job: JobModel) -> str:
        return (
            f"the pipeline stage of {name_ranks(self.ranks)} computes for"
            f" {ms(self.heavy_ns):,.1f} ms a step against {ms(self.light_ns):,.1f} ms in the"
            f" others, which costs {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Move layers out of that stage; the last one also has the output layer and the loss."
            " If the stages used to be even, check its hosts instead."
        )

    def details(self, job: JobModel) -> list[str]:
        return [f"The pipeline has {self.stages} stages."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "stages": self.stages,
            "stage_ms": ms(self.heavy_ns),
            "other_stages_ms": ms(self.light_ns),
        }


def detect(job: JobModel) -> Iterator[StageImbalance]:
    """Yields the heaviest stages, if they compute for long enough beyond the stages' mean."""
    times = job.times
    stages = job.stages
    if len(stages) < 2:
        return
    compute_ns = times.total(COMPUTE)
    by_stage = _compute_by_stage_ns(job)
    excess_ns = np.nan_to_num(by_stage - mean(by_stage, axis=0))  # by stage and step
    mean_excess_ns = mean(excess_ns)
    heaviest = int(mean_excess_ns.argmax())
    episode = episodes.find_lasting(excess_ns[heaviest], times.step_ns, job.is_short_run)
    if not episode:
        return

    is_heavy = mean_excess_ns >= _NEARLY_HEAVIEST * mean_excess_ns.max()
    heavy = np.concatenate([stages[index] for index in np.flatnonzero(is_heavy)])
    light = np.concatenate([stages[index] for index in np.flatnonzero(~is_heavy)])

    def usual(ns: Array, ranks: Array) -> float:
        return float(median(median(ns[np.ix_(episode.steps, ranks)])))

    yield StageImbalance(
        episode=episode,
        times=times,
        ranks=sorted(times.ranks[heavy].tolist()),
        phase=max(COMPUTE, key=lambda part: usual(times[part], heavy) - usual(times[part], light)),
        witnesses=times.ranks[light[:1]].tolist(),
        stages=len(stages),
        heavy_ns=usual(compute_ns, heavy),
        light_ns=usual(compute_ns, light),
    )


def _compute_by_stage_ns(job: JobModel) -> Array:
    """By stage and step, the time for which its median rank computes."""
    compute_ns = job.times.total(COMPUTE)
    return np.array([median(compute_ns[:, stage]) for stage in job.stages])
