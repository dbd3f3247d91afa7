"""Gradients that are being accumulated are reduced after every microbatch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.gradient_exchange import MAX_BYTES_OF_METRICS
from ticktrace_analysis.model.group_roles import GroupRole
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import NO_CULPRIT, size

_TOLERANCE = 0.01  # A loss or a norm may be reduced beside the gradients.


@dataclass(kw_only=True, eq=False)
class RedundantSync(LostTime):
    """Each backward pass of a step is followed by the same all-reduces, where the last would do."""

    kind = "communication"

    microbatches: int
    gradient_bytes: int

    def summary(self, job: JobModel) -> str:
        return (
            f"{NO_CULPRIT}: gradients are reduced in every microbatch, {self.microbatches} times a"
            f" step, which costs {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Put `model.no_sync()` around all microbatches but the last. It has to include the"
            " forward pass: around `backward` alone it does nothing."
        )

    def details(self, job: JobModel) -> list[str]:
        return [f"Each of those times moves all {size(self.gradient_bytes)} of them."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"microbatches": self.microbatches, "gradient_bytes": self.gradient_bytes}


def detect(job: JobModel) -> Iterator[RedundantSync]:
    """Yields the time for which all reductions but the last microbatch's block the typical rank."""
    times = job.times
    if not len(times) or "early_reduction" not in times.layers or _reduces_activations(job):
        return
    passes = times["backward_passes"]
    last_bytes = times["reduced_bytes"] - times["early_reduced_bytes"]
    # Two models that are trained in turn, as in a GAN, have gradients of different sizes.
    difference = np.abs(times["early_reduced_bytes"] - (passes - 1) * last_bytes)
    is_repeated = (passes > 1) & (difference < _TOLERANCE * times["reduced_bytes"])
    is_repeated &= last_bytes > MAX_BYTES_OF_METRICS
    lost_ns = np.nan_to_num(median(times["early_reduction"] * is_repeated))
    episode = episodes.find_lasting(lost_ns, times.step_ns, job.is_short_run)
    if episode:
        yield RedundantSync(
            episode=episode,
            times=times,
            cause=Cause.REDUNDANT_SYNC,
            phase="transfer",
            witnesses=times.ranks[:2].tolist(),
            microbatches=int(median(median(passes[episode.affected]))),
            gradient_bytes=int(median(median(last_bytes[episode.affected]))),
        )


def _reduces_activations(job: JobModel) -> bool:
    """Such a job needs all-reduces in every microbatch."""
    roles = {job.layout.role(group) for group in job.layout.groups}
    return GroupRole.DATA not in roles or not roles.isdisjoint(
        {GroupRole.TENSOR, GroupRole.CONTEXT}
    )
