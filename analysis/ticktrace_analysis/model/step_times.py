"""Where each rank's time goes in each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ticktrace_analysis.model.arrays import median, memory_order
from ticktrace_schemas.rows import Array

COMPUTE = ("forward", "backward", "optimizer", "graph")
WORK = ("data", "rollout", *COMPUTE)
OWN_PARTS = (*WORK, "other")  # in which a rank can be late
TRAINING = (*WORK, "gc", "other", "wait", "transfer")
PAUSES = ("checkpoint", "evaluation", "compile")
PARTS = (*TRAINING, *PAUSES)  # They add up to the step.
FIGURES = (*PARTS, "overlapped")  # what views show of a step


@dataclass(frozen=True, eq=False)
class StepTimes:
    """The times of some steps on some ranks.

    `times["forward"]` is an array of nanoseconds with a row for each step and a column for each
    rank, and NaN where a rank lacks a step. The key is one of `PARTS`, or one of these:

    - "step", the wall time, which is the sum of the parts;
    - "overlapped", in which communication runs beside the other parts;
    - "worker_wait", the share of "wait" that is for processes that do not train;
    - "forward_passes" and "backward_passes", which may read 0 for 1;
    - "uneven_bytes", that a rank gives to all-to-alls in which its peers' sizes are not the same;
    - "reduced_bytes" of all-reduces outside the forward pass, if there are "early_reduced_bytes":
      those before the last backward pass, which block for the time "early_reduction";
    - one of `QUEUE_COUNTS`, which is a count and not a time;
    - one of `resources.COLUMNS`, whose levels mean something only where "sampled_ns" is above 0.
    """

    steps: Array  # each row's place, which only rises: see `step_order`
    numbers: Array  # each row's step number, as the job gave it
    starts_ns: Array  # each row's start, in Unix time
    step_ns: Array  # each row's time without pauses, and without the waits for them
    ranks: Array  # each column's rank
    layers: Mapping[str, Array]  # by key: "step", and those of the others that may not be all zeros

    @classmethod
    def join(cls, blocks: Sequence["StepTimes"]) -> Self:
        """Joins blocks that are in the order of their steps. They may have different ranks."""
        empty = [np.zeros(0, np.int64)]
        steps = np.concatenate([block.steps for block in blocks] + empty)
        numbers = np.concatenate([block.numbers for block in blocks] + empty)
        starts_ns = np.concatenate([block.starts_ns for block in blocks] + empty)
        step_ns = np.concatenate([block.step_ns for block in blocks] + [np.zeros(0)])
        ranks = np.unique(np.concatenate([block.ranks for block in blocks] + empty))
        shape = len(steps), len(ranks)
        layers = {}
        for name in {"step"}.union(*(block.layers for block in blocks)):
            layers[name] = np.empty(shape, np.float32, order=memory_order(*shape))
            row = 0
            for block in blocks:
                rows = layers[name][row : row + len(block)]
                if len(block.ranks) == len(ranks):
                    rows[:] = block[name]
                else:
                    rows[:] = np.nan
                    rows[:, np.searchsorted(ranks, block.ranks)] = block[name]
                row += len(block)
        return cls(steps, numbers, starts_ns, step_ns, ranks, layers)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: str) -> Array:
        layer = self.layers.get(part)
        return self._zeros if layer is None else layer

    def total(self, parts: Sequence[str]) -> Array:
        """The sum of these parts, by step and rank."""
        return np.asarray(sum((self[part] for part in parts if part in self.layers), self._zeros))

    def longest(self, part: str) -> Array:
        """By step, the longest time that any rank has in this part."""
        if part not in self.layers:
            return np.zeros(len(self))
        return np.asarray(np.fmax.reduce(self[part], axis=1, initial=0), np.float64)

    def during(self, rows: slice | Array) -> "StepTimes":
        """The times of these rows alone."""
        by_row = self.steps[rows], self.numbers[rows], self.starts_ns[rows], self.step_ns[rows]
        layers = {name: layer[rows] for name, layer in self.layers.items()}
        return StepTimes(*by_row, self.ranks, layers)

    def typical_rank(self) -> "StepTimes":
        """The times of a job with one rank: the median of them all, but the longest pauses."""
        layers = {"step": self.wall_ns.astype(np.float32)[:, None]}
        for name in self.used:
            by_step = self.longest(name) if name in PAUSES else median(self[name])
            layers[name] = by_step.astype(np.float32)[:, None]
        return replace(self, ranks=np.zeros(1, int), layers=layers)

    def end_ns(self, row: int) -> int:
        """When the step in this row ended, in Unix time, as far as the next one's start shows."""
        if 0 <= row < len(self) - 1:
            return int(self.starts_ns[row + 1])
        return int(self.starts_ns[row]) + int(self.step_ns[row])

    @cached_property
    def wall_ns(self) -> Array:
        """The job's wall time for each step: the median of its ranks'."""
        return np.maximum(median(self["step"]), 1).astype(np.float64)

    @cached_property
    def used(self) -> list[str]:
        """Those of `FIGURES` that took any time."""
        return [name for name in FIGURES if name in self.layers and (self[name] > 0).any()]

    @cached_property
    def _zeros(self) -> Array:
        return np.asarray(self.layers["step"] * 0)


class StepWindow:
    """Steps that come in blocks, and that are let go from the oldest on."""

    def __init__(self) -> None:
        self._blocks: list[StepTimes] = []

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    @property
    def first_place(self) -> int:
        """The place of its oldest step, or 0."""
        return next((int(block.steps[0]) for block in self._blocks if len(block)), 0)

    def add(self, block: StepTimes) -> None:
        """Takes steps that follow those it has."""
        self._blocks.append(block)

    def times(self) -> StepTimes:
        """All its steps."""
        if len(self._blocks) != 1:
            self._blocks = [StepTimes.join(self._blocks)]
        return self._blocks[0]

    def last_step_ns(self, count: int) -> Array:
        """`step_ns` of the last so many steps, which spares joining them all."""
        tails = [block.step_ns[-count:] for block in self._blocks[-count:]]
        return np.concatenate([np.zeros(0), *tails])[-count:]

    def keep_last(self, count: int) -> None:
        """Lets go of all steps but the last so many."""
        excess = len(self) - count
        while excess > 0:
            oldest = self._blocks.pop(0)
            if len(oldest) > excess:
                self._blocks.insert(0, oldest.during(slice(excess, None)))
            excess -= len(oldest)
