"""Where each rank's time goes in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.cells import Cells
from ticktrace_schemas.rows import Array

COMPUTE = ("forward", "backward", "optimizer", "graph")
WORK = ("data", "rollout", *COMPUTE)
TRAINING = (*WORK, "gc", "other", "wait", "transfer")
PAUSES = ("checkpoint", "evaluation", "compile")
PARTS = (*TRAINING, *PAUSES)  # They add up to the step.
FIGURES = (*PARTS, "overlapped")  # what views show of a step
_LAYERS = ("step", *FIGURES, "worker_wait")


@dataclass(frozen=True, eq=False)
class StepTimes:
    """The times of some steps on some ranks.

    `times["forward"]` is an array of nanoseconds with a row for each step and a column for each
    rank, and NaN where a rank lacks a step. The key is one of `PARTS`, or one of these:

    - "step", the wall time, which is the sum of the parts;
    - "overlapped", in which communication runs beside the other parts;
    - "worker_wait", the share of "wait" that is for processes that do not train.
    """

    steps: Array  # each row's place, which only rises: see `step_order`
    numbers: Array  # each row's step number, as the job gave it
    starts_ns: Array  # each row's start, in Unix time
    step_ns: Array  # each row's time without pauses, and without the waits for them
    ranks: Array  # each column's rank
    ns: Array  # by layer, step and rank

    @classmethod
    def of(cls, cells: Cells, ns: dict[str, Array], step_ns: Array) -> Self:
        """From each key's nanoseconds in each cell. The steps' numbers are their places."""
        shape = len(cells.ranks), len(cells.steps)
        layers = np.empty((len(_LAYERS), *shape[::-1]), np.float32)
        for layer, name in zip(layers, _LAYERS, strict=True):
            layer[:] = cells.by_step_and_rank(ns[name])
        # A step starts when its first rank's does.
        first_rank = cells.is_filled.reshape(shape).argmax(axis=0)
        starts_ns = cells.start.reshape(shape)[first_rank, np.arange(len(cells.steps))]
        return cls(cells.steps, cells.steps, starts_ns, step_ns, cells.ranks, layers)

    @classmethod
    def join(cls, blocks: Sequence["StepTimes"]) -> Self:
        """Joins blocks that are in the order of their steps. They may have different ranks."""
        empty = [np.zeros(0, np.int64)]
        steps = np.concatenate([block.steps for block in blocks] + empty)
        numbers = np.concatenate([block.numbers for block in blocks] + empty)
        starts_ns = np.concatenate([block.starts_ns for block in blocks] + empty)
        step_ns = np.concatenate([block.step_ns for block in blocks] + [np.zeros(0)])
        ranks = np.unique(np.concatenate([block.ranks for block in blocks] + empty))
        ns = np.empty((len(_LAYERS), len(steps), len(ranks)), np.float32)
        row = 0
        for block in blocks:
            rows = ns[:, row : row + len(block)]
            if len(block.ranks) == len(ranks):
                rows[:] = block.ns
            else:
                rows[:] = np.nan
                rows[:, :, np.searchsorted(ranks, block.ranks)] = block.ns
            row += len(block)
        return cls(steps, numbers, starts_ns, step_ns, ranks, ns)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: str) -> Array:
        return np.asarray(self.ns[_LAYERS.index(part)])

    def total(self, parts: Sequence[str]) -> Array:
        """The sum of these parts, by step and rank."""
        return np.asarray(sum(self[part] for part in parts))

    def longest(self, part: str) -> Array:
        """By step, the longest time that any rank has in this part."""
        return np.asarray(np.fmax.reduce(self[part], axis=1, initial=0), np.float64)

    def during(self, rows: slice | Array) -> "StepTimes":
        """The times of these rows alone."""
        by_row = self.steps[rows], self.numbers[rows], self.starts_ns[rows], self.step_ns[rows]
        return StepTimes(*by_row, self.ranks, self.ns[:, rows])

    def typical_rank(self) -> "StepTimes":
        """The times of a job with one rank: the median of them all, but the longest pauses."""
        ns = np.zeros((len(_LAYERS), len(self), 1), np.float32)
        for name in ("step", *self.used):
            by_step = self.longest(name) if name in PAUSES else median(self[name])
            ns[_LAYERS.index(name), :, 0] = by_step
        return replace(self, ranks=np.zeros(1, int), ns=ns)

    @cached_property
    def wall_ns(self) -> Array:
        """The job's wall time for each step: the median of its ranks'."""
        return np.maximum(median(self["step"]), 1).astype(np.float64)

    @cached_property
    def used(self) -> list[str]:
        """Those of `FIGURES` that took any time."""
        return [name for name in FIGURES if (self[name] > 0).any()]
