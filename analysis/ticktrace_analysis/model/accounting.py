"""Divides each rank's step among its parts, so that every moment counts once.

The spans of a cell are laid over each other in layers, and a moment belongs to the topmost layer
that covers it.
"""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.cells import Cells
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_analysis.model.spans import match_collectives
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array, concat_rows

_COMPUTE = {
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
}
_LEFT_OUT = -1.0  # the end of a span that is not to count


def divide_steps(cells: Cells, spans: Array) -> dict[str, Array]:
    """For "step", "pause" and each part of a step, its nanoseconds in each cell."""
    spans = concat_rows([spans, cells.gaps(spans.dtype), _inferred_optimizer_spans(spans)])
    cell = cells.index_of(spans)
    inside = np.flatnonzero((cell >= 0) & cells.is_filled[cell])
    return _Axis(cells, spans.take(inside), cell[inside]).divide()


def to_step_times(cells: Cells, ns_by_part: dict[str, Array]) -> StepTimes:
    """The result of `divide_steps`, by step and rank. A step starts when its first rank's does."""
    shape = len(cells.ranks), len(cells.steps)
    by_step_and_rank = {
        part: np.where(cells.is_filled, ns, np.nan).reshape(shape).T
        for part, ns in ns_by_part.items()
    }
    first_rank = cells.is_filled.reshape(shape).argmax(axis=0)
    starts_ns = cells.start.reshape(shape)[first_rank, np.arange(len(cells.steps))]
    return StepTimes.of(cells.steps, starts_ns, cells.ranks, by_step_and_rank)


def _inferred_optimizer_spans(spans: Array) -> Array:
    """The optimizer's span at the end of each step that was inferred from it."""
    updates = spans.compress(spans["traits"] & Trait.INFERRED > 0)
    updates["start"] = updates["end"] - updates["update_ns"]
    updates["part"] = Part.OPTIMIZER
    return updates


class _Layer(NamedTuple):
    part: str
    has_span: Array
    ends: Array  # up to which each span counts


class _Axis:
    """All cells laid end to end on one time axis, so that one pass over arrays serves them all.

    Its arrays have an item for each span, in the order of their starts on that axis.
    """

    def __init__(self, cells: Cells, spans: Array, cell: Array) -> None:
        origins = cells.gap_start[cell]
        start = np.maximum(spans["start"] - origins, 0).astype(np.float64)
        end = np.maximum(spans["end"] - origins, 0).astype(np.float64)
        cell_lengths = np.zeros(cells.count)
        np.maximum.at(cell_lengths, cell, end + 1)
        offsets = (np.cumsum(cell_lengths) - cell_lengths)[cell]
        start += offsets
        end += offsets

        order = np.argsort(start, kind="stable")
        self._cells = cells
        self._spans = spans.take(order)
        self._cell = cell[order]
        self._start = start[order]
        self._end = end[order]
        self._part = self._spans["part"].copy()  # A contiguous copy is faster to compare.
        self._traits = self._spans["traits"].copy()
        self._is_on_device = self._traits & Trait.ON_DEVICE > 0
        self._is_communication = self._part >= Part.COLLECTIVE

    def divide(self) -> dict[str, Array]:
        """For "step", "pause" and each part of a step, its nanoseconds in each cell."""
        is_compute = self._find_compute()
        is_phase = is_compute | (self._part == Part.DATA)
        phase_ends = np.maximum.accumulate(np.where(is_phase, self._end, _LEFT_OUT))
        on_host = self._is_communication & ~self._is_on_device
        on_device = self._is_communication & self._is_on_device
        inside_phase = on_host & (self._start < phase_ends)
        is_overlapped = self._find_early_buckets(inside_phase, phase_ends)

        top_to_bottom = [
            _Layer("pause", self._part == Part.PAUSE, self._end),
            _Layer("gc", self._part == Part.GC, self._end),
            _Layer("blocked", on_device, self._end),
            _Layer("blocked", inside_phase & ~is_overlapped, np.minimum(self._end, phase_ends)),
            *(
                _Layer(name, is_compute & (self._part == part), self._end)
                for name, part in _COMPUTE.items()
            ),
            _Layer("data", self._part == Part.DATA, self._end),
            _Layer("blocked", on_host, self._end),
        ]
        whole = self._covered(np.where(self._part == Part.STEP, self._end, _LEFT_OUT))
        ns, covered = self._visible_time(top_to_bottom, whole, on_device)

        blocked = ns.pop("blocked")
        transfer = self._transfer(self._is_communication & ~is_overlapped)
        ns["transfer"] = np.minimum(transfer, blocked)
        ns["wait"] = blocked - ns["transfer"]
        ns["other"] = whole - covered
        ns["step"] = whole - ns["pause"]
        return ns

    def _find_compute(self) -> Array:
        """The spans that compute. In a cell whose device is timed, the host's only launch."""
        is_compute = np.isin(self._part, list(_COMPUTE.values()))
        has_timed_device = self._sum_by_cell(is_compute & self._is_on_device, 1) > 0
        return np.asarray(is_compute & (self._is_on_device == has_timed_device[self._cell]))

    def _find_early_buckets(self, inside_phase: Array, phase_ends: Array) -> Array:
        """The reductions beside a backward pass but the last, which is all that it waits for."""
        is_asynchronous = self._traits & Trait.RANGE > 0
        is_asynchronous |= self._spans["tid"] != self._cells.tid[self._cell]
        is_reduction = self._traits & Trait.REDUCES > 0
        buckets = np.flatnonzero(inside_phase & is_asynchronous & is_reduction)
        buckets = buckets[np.lexsort((self._spans["group"][buckets], phase_ends[buckets]))]

        next_is_in_same_phase = np.diff(phase_ends[buckets]) == 0
        next_is_in_same_group = np.diff(self._spans["group"][buckets]) == 0
        is_early = np.zeros(len(inside_phase), bool)
        is_early[buckets[:-1][next_is_in_same_phase & next_is_in_same_group]] = True
        return is_early

    def _visible_time(
        self, layers: list[_Layer], whole: Array, on_device: Array
    ) -> tuple[dict[str, Array], Array]:
        """By part, the time that no higher layer covers; and the time that any layer covers."""
        visible = {layer.part: np.zeros(self._cells.count) for layer in layers}
        ends = np.full(len(self._part), _LEFT_OUT)
        covered = np.zeros(self._cells.count)
        for layer in layers:
            if layer.has_span.any():
                ends[layer.has_span] = layer.ends[layer.has_span]
                with_layer = np.minimum(self._exposed(ends, on_device), whole)
                visible[layer.part] += with_layer - covered
                covered = with_layer
        return visible, covered

    def _exposed(self, ends: Array, on_device: Array) -> Array:
        """As `_covered`, but communication `on_device` counts only while no other kernel runs."""
        if not on_device.any():
            return self._covered(ends)
        is_kernel = self._part == Part.KERNEL
        if not is_kernel.any():
            return self._covered(ends)
        with_kernels = np.where(is_kernel, self._end, ends)
        kernels_and_the_rest = np.where(on_device, _LEFT_OUT, with_kernels)
        communication_alone = self._covered(with_kernels) - self._covered(kernels_and_the_rest)
        the_rest = self._covered(np.where(on_device, _LEFT_OUT, ends))
        return np.asarray(the_rest + communication_alone)

    def _transfer(self, is_blocking: Array) -> Array:
        """For each cell, the sum of its collectives' shortest durations on any rank.

        A collective ends on all its ranks at once, so the last rank to come has not waited.
        """
        can_be_matched = (self._part == Part.COLLECTIVE) | (self._spans["seq"] >= 0)
        is_counted = is_blocking & can_be_matched & (self._spans["group"] >= 0)
        spans = self._spans.compress(is_counted)
        collective = match_collectives(spans)
        shortest = np.full(len(spans), np.inf)
        np.minimum.at(shortest, collective, (spans["end"] - spans["start"]).astype(np.float64))
        return self._sum_by_cell(is_counted, shortest[collective])

    def _covered(self, ends: Array) -> Array:
        """For each cell, the length of the union of its spans, if they ended at `ends`."""
        counted = np.flatnonzero(ends >= 0)
        reach = np.maximum.accumulate(ends[counted])
        reach_before = np.r_[-1, reach[:-1]]
        added = np.maximum(reach - np.maximum(self._start[counted], reach_before), 0)
        return np.bincount(self._cell[counted], added, self._cells.count)

    def _sum_by_cell(self, is_chosen: Array, values: Array | float) -> Array:
        weights = np.broadcast_to(values, int(is_chosen.sum()))
        return np.bincount(self._cell[is_chosen], weights, self._cells.count)
