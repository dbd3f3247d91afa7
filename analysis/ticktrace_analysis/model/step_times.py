"""Where each rank's time goes in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_schemas.rows import Array

WORK = ("data", "forward", "backward", "optimizer", "graph")
PARTS = (*WORK, "gc", "other", "wait", "transfer")  # They add up to the step.
_LAYERS = ("step", *PARTS, "pause")


@dataclass(frozen=True, eq=False)
class StepTimes:
    """For "step", "pause" or a part, it gives ns by step and rank: NaN where one has none."""

    steps: Array  # their places, which only rise
    numbers: Array  # as the job gave them
    starts_ns: Array
    ranks: Array
    ns: Array

    @classmethod
    def of(cls, steps: Array, starts_ns: Array, ranks: Array, ns: dict[str, Array]) -> "StepTimes":
        layers = np.array([ns[name] for name in _LAYERS], np.float32)
        return cls(steps, steps, starts_ns, ranks, layers)

    @classmethod
    def join(cls, blocks: Sequence["StepTimes"]) -> "StepTimes":
        """The blocks are in the order of their steps."""
        nothing = [np.zeros(0, np.int64)]
        steps = np.concatenate([block.steps for block in blocks] + nothing)
        numbers = np.concatenate([block.numbers for block in blocks] + nothing)
        starts_ns = np.concatenate([block.starts_ns for block in blocks] + nothing)
        ranks = np.unique(np.concatenate([block.ranks for block in blocks] + nothing))
        ns, at = np.full((len(_LAYERS), len(steps), len(ranks)), np.nan, np.float32), 0
        for block in blocks:
            whole = len(block.ranks) == len(ranks)
            places = slice(None) if whole else np.searchsorted(ranks, block.ranks)
            ns[:, at : at + len(block), places], at = block.ns, at + len(block)
        return cls(steps, numbers, starts_ns, ranks, ns)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: str) -> Array:
        return np.asarray(self.ns[_LAYERS.index(part)])

    def total(self, parts: Sequence[str]) -> Array:
        return np.asarray(sum(self[part] for part in parts))

    def during(self, steps: slice | Array) -> "StepTimes":
        by_step = self.steps[steps], self.numbers[steps], self.starts_ns[steps]
        return StepTimes(*by_step, self.ranks, self.ns[:, steps])

    def typical(self) -> "StepTimes":
        """As if the job had one rank, the median of them all."""
        return replace(self, ranks=np.zeros(1, int), ns=median(self.ns)[:, :, None])

    @cached_property
    def step_ns(self) -> Array:
        """The job's time for each step."""
        return np.maximum(median(self["step"]), 1).astype(np.float64)

    @cached_property
    def used(self) -> list[str]:
        """The parts that took any time, and "pause" if there was one."""
        return [part for part in _LAYERS[1:] if (self[part] > 0).any()]
