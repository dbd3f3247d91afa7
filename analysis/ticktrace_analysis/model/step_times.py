"""Where each rank's time goes in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_schemas.rows import Array

COMPUTE = ("forward", "backward", "optimizer", "graph")
WORK = ("data", *COMPUTE)
PARTS = (*WORK, "gc", "other", "wait", "transfer")  # They add up to the step.
_LAYERS = ("step", *PARTS, "pause")


@dataclass(frozen=True, eq=False)
class StepTimes:
    """The times of some steps on some ranks.

    `times["forward"]` is an array of nanoseconds with a row for each step and a column for each
    rank, and NaN where a rank lacks a step. The key is one of `PARTS`, "step" or "pause".
    """

    steps: Array  # each row's place, which only rises: see `step_order`
    numbers: Array  # each row's step number, as the job gave it
    starts_ns: Array  # each row's start, in Unix time
    ranks: Array  # each column's rank
    ns: Array  # by layer, step and rank

    @classmethod
    def of(cls, steps: Array, starts_ns: Array, ranks: Array, ns: dict[str, Array]) -> Self:
        """From an array for each key. The steps' numbers are their places."""
        layers = np.array([ns[name] for name in _LAYERS], np.float32)
        return cls(steps, steps, starts_ns, ranks, layers)

    @classmethod
    def join(cls, blocks: Sequence["StepTimes"]) -> Self:
        """Joins blocks that are in the order of their steps. They may have different ranks."""
        empty = [np.zeros(0, np.int64)]
        steps = np.concatenate([block.steps for block in blocks] + empty)
        numbers = np.concatenate([block.numbers for block in blocks] + empty)
        starts_ns = np.concatenate([block.starts_ns for block in blocks] + empty)
        ranks = np.unique(np.concatenate([block.ranks for block in blocks] + empty))
        ns = np.full((len(_LAYERS), len(steps), len(ranks)), np.nan, np.float32)
        row = 0
        for block in blocks:
            has_all_ranks = len(block.ranks) == len(ranks)
            columns = slice(None) if has_all_ranks else np.searchsorted(ranks, block.ranks)
            ns[:, row : row + len(block), columns] = block.ns
            row += len(block)
        return cls(steps, numbers, starts_ns, ranks, ns)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: str) -> Array:
        return np.asarray(self.ns[_LAYERS.index(part)])

    def total(self, parts: Sequence[str]) -> Array:
        """The sum of these parts, by step and rank."""
        return np.asarray(sum(self[part] for part in parts))

    def during(self, rows: slice | Array) -> "StepTimes":
        """The times of these rows alone."""
        return StepTimes(
            self.steps[rows], self.numbers[rows], self.starts_ns[rows], self.ranks, self.ns[:, rows]
        )

    def median_rank(self) -> "StepTimes":
        """The times of a job with one rank, which is the median of them all."""
        return replace(self, ranks=np.zeros(1, int), ns=median(self.ns)[:, :, None])

    @cached_property
    def step_ns(self) -> Array:
        """The job's time for each step: the median of its ranks'."""
        return np.maximum(median(self["step"]), 1).astype(np.float64)

    @cached_property
    def used(self) -> list[str]:
        """The parts that took any time, and "pause" if there was one."""
        return [part for part in _LAYERS[1:] if (self[part] > 0).any()]
