"""How long each rank's parts took in its first steps, for when those are no longer kept."""

from collections.abc import Sequence

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.episodes import MIN_STEPS
from ticktrace_analysis.model.step_times import OWN_PARTS, StepTimes
from ticktrace_schemas.rows import Array


class EarlyPace:
    """It is given the steps in their order, some at a time, and keeps the medians of the first."""

    def __init__(self) -> None:
        self._first_steps = StepTimes.join([])
        self._ranks = np.zeros(0, np.int64)
        self._ns_by_part: dict[str, Array] = {}

    def add(self, times: StepTimes) -> None:
        """Takes steps that follow those it has had."""
        if self._ns_by_part:
            return
        first = StepTimes.join([self._first_steps, times.during(slice(MIN_STEPS))])
        if len(first) < MIN_STEPS:
            self._first_steps = first
            return
        self._first_steps = StepTimes.join([])
        self._ranks = first.ranks
        self._ns_by_part = {part: median(first[part][:MIN_STEPS], axis=0) for part in OWN_PARTS}

    def of(self, parts: Sequence[str], ranks: Array) -> Array:
        """For each of these ranks, the sum of these parts; NaN where that is not known."""
        early_ns = np.full(len(ranks), np.nan, np.float32)
        if self._ns_by_part:
            _, asked, known = np.intersect1d(ranks, self._ranks, return_indices=True)
            early_ns[asked] = sum(self._ns_by_part[part][known] for part in parts)
        return early_ns
