"""Divides each rank's step among its parts, so that every moment counts once.

A *cell* is one step of one rank, with the time since its last step. Its spans are laid over each
other, and a moment belongs to the topmost that covers it.
"""

import numpy as np

from ticktrace_analysis.model.spans import Part, Trait, matches
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array, join

_COMPUTE = {
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
}
_MOST_CELLS = 20_000_000


class Cells:
    """Of these step spans. `last` has each rank's step and end before them, and is brought up."""

    def __init__(self, steps: Array, last: dict[int, tuple[int, int]]) -> None:
        self.ranks = np.unique(steps["rank"])
        self.steps = np.unique(steps["step"])[-max(_MOST_CELLS // len(self.ranks), 1) :]
        self.count = len(self.ranks) * len(self.steps)
        cell = self.of(steps)
        steps, cell = steps.compress(cell >= 0), cell[cell >= 0]
        self.start, self.end = np.full((2, self.count), [[(1 << 63) - 1], [-(1 << 63)]])
        np.minimum.at(self.start, cell, steps["start"])
        np.maximum.at(self.end, cell, steps["end"])
        self.exists, self.tid = self.start <= self.end, np.zeros(self.count, np.int64)
        self.tid[cell] = steps["tid"]

        own = np.flatnonzero(self.exists)
        rank, step = self.ranks[own // len(self.steps)], self.steps[own % len(self.steps)]
        before = np.roll([step, self.end[own]], 1, axis=1)
        firsts = np.flatnonzero(np.diff(rank, prepend=-1))
        for at, number in zip(firsts.tolist(), rank[firsts].tolist(), strict=True):
            before[:, at] = last.get(number, (-2, 0))
        lasts = np.r_[firsts[1:], len(own)] - 1
        ends = zip(step[lasts].tolist(), self.end[own[lasts]].tolist(), strict=True)
        last.update(zip(rank[lasts].tolist(), ends, strict=True))
        self.gap_start = self.start.copy()
        follows = (before[0] == step - 1) & (before[1] < self.start[own])
        self.gap_start[own[follows]] = before[1][follows]

    def of(self, spans: Array) -> Array:
        """Each span's cell by its step, or -1."""
        rank = np.minimum(np.searchsorted(self.ranks, spans["rank"]), len(self.ranks) - 1)
        step = np.minimum(np.searchsorted(self.steps, spans["step"]), len(self.steps) - 1)
        known = (self.ranks[rank] == spans["rank"]) & (self.steps[step] == spans["step"])
        return np.where(known, rank * len(self.steps) + step, -1)

    def adopt(self, spans: Array) -> tuple[Array, Array]:
        """Of spans in no step: those before one of these, given its number; and the later ones."""
        own = np.flatnonzero(self.exists)
        ends = self.ranks[own // len(self.steps)] + 1j * self.end[own]  # by rank, then by time
        order = np.argsort(ends)
        at = np.searchsorted(ends[order], spans["rank"] + 1j * spans["start"], side="right")
        cell = own[order[np.minimum(at, len(own) - 1)]]
        is_later = (at == len(own)) | (self.ranks[cell // len(self.steps)] != spans["rank"])
        is_inside = ~is_later & (spans["start"] >= self.gap_start[cell])
        taken, cell = spans[is_inside], cell[is_inside]
        taken["step"] = self.steps[cell % len(self.steps)]
        # What lies between an evaluation's passes is a part of it.
        fills = (taken["part"] == Part.PAUSE) & (taken["end"] <= self.start[cell])
        taken["start"][fills] = self.gap_start[cell[fills]]
        taken["end"][fills] = self.start[cell[fills]]
        return taken, spans[is_later]

    def gaps(self, dtype: np.dtype[np.void]) -> Array:
        own = np.flatnonzero(self.gap_start < self.start)
        gaps = np.zeros(len(own), dtype)
        gaps["rank"] = self.ranks[own // len(self.steps)]
        gaps["step"] = self.steps[own % len(self.steps)]
        gaps["start"], gaps["end"], gaps["part"] = self.gap_start[own], self.start[own], Part.STEP
        return gaps


def account(cells: Cells, spans: Array) -> StepTimes:
    spans = join([spans, cells.gaps(spans.dtype), _updates(spans)])
    cell = cells.of(spans)
    at = np.flatnonzero((cell >= 0) & cells.exists[cell])
    line = _Line(cells, spans.take(at), cell[at])
    ns = line.divide()
    shape = len(cells.ranks), len(cells.steps)
    by_step = {name: np.where(cells.exists, v, np.nan).reshape(shape).T for name, v in ns.items()}
    first = cells.exists.reshape(shape).argmax(axis=0)
    starts_ns = cells.start.reshape(shape)[first, np.arange(len(cells.steps))]
    return StepTimes.of(cells.steps, starts_ns, cells.ranks, by_step)


def _updates(spans: Array) -> Array:
    """The optimizer's span at the end of each step that was inferred from it."""
    updates = spans.compress(spans["traits"] & Trait.INFERRED > 0)
    updates["start"] = updates["end"] - updates["update_ns"]
    updates["part"] = Part.OPTIMIZER
    return updates


class _Line:
    """The cells laid end to end, so that one pass over sorted arrays serves them all."""

    def __init__(self, cells: Cells, spans: Array, cell: Array) -> None:
        start, end = (
            np.maximum(spans[edge] - cells.gap_start[cell], 0).astype(np.float64)
            for edge in ("start", "end")
        )
        lengths = np.zeros(cells.count)
        np.maximum.at(lengths, cell, end + 1)
        offsets = (np.cumsum(lengths) - lengths)[cell]
        order = np.argsort(start + offsets, kind="stable")
        self._cells, self._spans, self._cell = cells, spans.take(order), cell[order]
        self._start, self._end = (start + offsets)[order], (end + offsets)[order]
        self._part, self._traits = self._spans["part"].copy(), self._spans["traits"].copy()

    def divide(self) -> dict[str, Array]:
        part, on_device = self._part, self._traits & Trait.ON_DEVICE > 0
        computes, talks = np.isin(part, list(_COMPUTE.values())), part >= Part.COLLECTIVE
        # Where the device is timed, the host's phases are only launches.
        computes &= on_device == (self._sum(computes & on_device, 1) > 0)[self._cell]
        reach = np.maximum.accumulate(np.where(computes | (part == Part.DATA), self._end, -1))
        in_phase = talks & ~on_device & (self._start < reach)
        overlapped = self._early_buckets(in_phase, reach)
        layers = [
            ("pause", part == Part.PAUSE, self._end),
            ("gc", part == Part.GC, self._end),
            ("blocked", talks & on_device, self._end),
            ("blocked", in_phase & ~overlapped, np.minimum(self._end, reach)),
            *((name, computes & (part == code), self._end) for name, code in _COMPUTE.items()),
            ("data", part == Part.DATA, self._end),
            ("blocked", talks & ~on_device, self._end),
        ]
        whole = self._covered(np.where(part == Part.STEP, self._end, -1))
        ns = {name: np.zeros(self._cells.count) for name, _, _ in layers}
        laid, covered = np.full(len(part), -1.0), np.zeros(self._cells.count)
        for name, chosen, until in layers:
            if chosen.any():
                laid[chosen] = until[chosen]
                below, covered = covered, np.minimum(self._exposed(laid, talks & on_device), whole)
                ns[name] += covered - below
        blocked, transfer = ns.pop("blocked"), self._transfer(talks & ~overlapped)
        ns["transfer"] = np.minimum(transfer, blocked)
        ns["wait"], ns["other"] = blocked - ns["transfer"], whole - covered
        return ns | {"step": whole - ns["pause"]}

    def _early_buckets(self, in_phase: Array, phase_ends: Array) -> Array:
        """Gradients are reduced beside the backward pass, which waits for the last bucket alone."""
        beside = self._traits & Trait.RANGE > 0
        beside |= self._spans["tid"] != self._cells.tid[self._cell]
        at = np.flatnonzero(in_phase & beside & (self._traits & Trait.REDUCES > 0))
        at = at[np.lexsort((self._spans["group"][at], phase_ends[at]))]
        is_followed = (np.diff(phase_ends[at]) == 0) & (np.diff(self._spans["group"][at]) == 0)
        early = np.zeros(len(in_phase), bool)
        early[at[:-1][is_followed]] = True
        return early

    def _exposed(self, ends: Array, device_talks: Array) -> Array:
        """As `_covered`, but communication on the device counts only while no other kernel runs."""
        if not device_talks.any() or not (kernels := self._part == Part.KERNEL).any():
            return self._covered(ends)
        with_kernels = np.where(kernels, self._end, ends)
        without_talks = np.where(device_talks, -1, with_kernels)
        talks_alone = self._covered(with_kernels) - self._covered(without_talks)
        return np.asarray(self._covered(np.where(device_talks, -1, ends)) + talks_alone)

    def _transfer(self, chosen: Array) -> Array:
        """A collective ends on all its ranks at once, so the last to come has not waited."""
        can_match = (self._part == Part.COLLECTIVE) | (self._spans["seq"] >= 0)
        chosen = chosen & can_match & (self._spans["group"] >= 0)
        spans = self._spans.compress(chosen)
        same, shortest = matches(spans), np.full(len(spans), np.inf)
        np.minimum.at(shortest, same, (spans["end"] - spans["start"]).astype(np.float64))
        return self._sum(chosen, shortest[same])

    def _covered(self, ends: Array) -> Array:
        """For each cell, the length of the union of its spans. One that ends at -1 is left out."""
        at = np.flatnonzero(ends >= 0)
        at = at[np.argsort(self._start[at], kind="stable")]
        reach = np.maximum.accumulate(ends[at])
        new = np.maximum(reach - np.maximum(self._start[at], np.r_[-1, reach[:-1]]), 0)
        return np.bincount(self._cell[at], new, self._cells.count)

    def _sum(self, chosen: Array, values: Array | float) -> Array:
        weights = np.broadcast_to(values, int(chosen.sum()))
        return np.bincount(self._cell[chosen], weights, self._cells.count)
