"""Divides each rank's step among its parts, so that every moment counts once.

The spans of a cell are laid over each other in layers, and a moment belongs to the topmost layer
that covers it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.axis import LEFT_OUT, Axis
from ticktrace_analysis.model.cells import Cells
from ticktrace_analysis.model.parts import Part, Trait, is_pause
from ticktrace_analysis.model.step_times import PARTS, PAUSES
from ticktrace_analysis.model.transfer import transfer_ns
from ticktrace_schemas.rows import Array, concat_rows

_COMPUTE = {
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
}
_MIN_SHARE_IN_FORWARD = 0.25  # of a group's reductions: with so many, they are not of gradients


class _Layer(NamedTuple):
    name: str
    has_span: Array
    ends: Array  # up to which each span counts


class Accounting:
    """The spans of some cells, and what each of them means for its step's time."""

    def __init__(self, cells: Cells, spans: Array) -> None:
        spans = _without_background_pauses(cells, spans)
        added = [
            cells.gaps(spans.dtype),
            _inferred_optimizer_spans(spans),
            _evaluation_fillers(cells, spans),
            _rollout_fillers(cells, spans),
        ]
        axis = Axis(cells, concat_rows([spans, *added]))
        self._axis = axis
        self._is_on_device = axis.has(Trait.ON_DEVICE)
        self._is_filler = axis.has(Trait.FILLER)
        self._is_communication = axis.part >= Part.COLLECTIVE
        self._is_kernel_communication = self._is_communication & self._is_on_device
        self._is_compute = self._find_compute()
        self._is_rollout = (axis.part == Part.ROLLOUT) & ~self._is_filler
        is_forward = (self._is_compute & (axis.part == Part.FORWARD)) | self._is_rollout
        self._is_in_forward = axis.start < axis.reach(is_forward)

    def communication(self) -> Array:
        """The collectives and messages, with `Trait.IN_FORWARD` where they start in that pass."""
        is_chosen = self._is_communication & ~self._axis.has(Trait.WAIT)
        spans = self._axis.spans.compress(is_chosen)
        spans["traits"][self._is_in_forward[is_chosen]] |= Trait.IN_FORWARD
        return spans

    def divide(self) -> dict[str, Array]:
        """For each key of a `StepTimes`, and for "paused", its nanoseconds in each cell."""
        axis = self._axis
        phase_ends = axis.reach(self._is_compute | self._is_rollout | (axis.part == Part.DATA))
        is_beside = axis.has(Trait.ASYNC) | self._find_early_buckets(phase_ends)
        is_blocking = self._is_communication & ~is_beside
        transfer = self._transfer(is_blocking | (self._is_communication & axis.has(Trait.ASYNC)))

        # Inside a pause, the wait for other ranks is no part of it, and the transfer is.
        pause_ends = axis.reach(is_pause(axis.part))
        blocks_pause = is_blocking & (axis.start < pause_ends)
        layers = [
            _Layer("wait", blocks_pause, np.minimum(axis.end - transfer, pause_ends)),
            *self._pause_layers(),
            *self._training_layers(is_blocking, phase_ends),
        ]
        whole = axis.covered(axis.ends_of(axis.part == Part.STEP))
        ns = self._visible_time(layers, whole)

        blocked = ns["blocked"]
        # One wait may be for several collectives at once, whose transfers then overlap too.
        transfer_ends = np.where(is_blocking & ~blocks_pause, axis.start + transfer, LEFT_OUT)
        ns["transfer"] = np.minimum(axis.covered(transfer_ends), blocked)
        ns["wait"] += blocked - ns["transfer"] + ns["worker_wait"] + ns["capture"]
        ns["other"] = whole - sum(ns[part] for part in PARTS)
        return {part: ns[part] for part in PARTS} | {
            "step": whole,
            "overlapped": np.minimum(self._overlapped(is_beside, blocks_pause, blocked), whole),
            "worker_wait": ns["worker_wait"],
            "paused": sum((ns[part] for part in PAUSES), ns["capture"]),
        }

    def _pause_layers(self) -> list[_Layer]:
        """From top to bottom."""
        axis = self._axis
        is_evaluation = axis.part == Part.EVALUATION
        fills_gap = is_evaluation & self._is_filler
        gap_ends = axis.reach(fills_gap)
        waits_in_gap = (axis.part == Part.WORKER_WAIT) & (axis.start < gap_ends)
        return [
            _Layer("capture", axis.part == Part.CAPTURE, axis.end),
            _Layer("checkpoint", axis.part == Part.CHECKPOINT, axis.end),
            _Layer("compile", axis.part == Part.COMPILE, axis.end),
            _Layer("evaluation", is_evaluation & ~fills_gap, axis.end),
            _Layer("worker_wait", waits_in_gap, axis.end),
            _Layer("evaluation", fills_gap, axis.end),
        ]

    def _training_layers(self, is_blocking: Array, phase_ends: Array) -> list[_Layer]:
        """From top to bottom. Work that begins beside a collective is on top of it."""
        axis = self._axis
        on_host = is_blocking & ~self._is_on_device
        blocks_all = self._is_kernel_communication | (on_host & axis.has(Trait.WAIT))
        blocks_phase = on_host & (axis.start < phase_ends)
        return [
            _Layer("gc", axis.part == Part.GC, axis.end),
            _Layer("blocked", blocks_all, axis.end),
            _Layer("blocked", blocks_phase, np.minimum(axis.end, phase_ends)),
            _Layer("rollout", self._is_rollout, axis.end),
            *(
                _Layer(name, self._is_compute & (axis.part == part), axis.end)
                for name, part in _COMPUTE.items()
            ),
            _Layer("data", axis.part == Part.DATA, axis.end),
            _Layer("blocked", self._may_block_on_host(), axis.end),
            _Layer("worker_wait", axis.part == Part.WORKER_WAIT, axis.end),
            _Layer("rollout", (axis.part == Part.ROLLOUT) & self._is_filler, axis.end),
        ]

    def _may_block_on_host(self) -> Array:
        return np.asarray(self._is_communication & ~self._axis.has(Trait.ASYNC | Trait.ON_DEVICE))

    def _find_compute(self) -> Array:
        """The spans that compute. In a cell whose device is timed, the host's only launch."""
        axis = self._axis
        is_compute = (axis.part >= Part.FORWARD) & (axis.part <= Part.GRAPH)
        has_timed_device = axis.is_in_cell_with(is_compute & self._is_on_device)
        return np.asarray(is_compute & (self._is_on_device == has_timed_device))

    def _find_early_buckets(self, phase_ends: Array) -> Array:
        """The reductions beside a backward pass but the last, which is all that it waits for.

        This is for traces that do not say which collectives are asynchronous, such as a profiler's.
        """
        axis = self._axis
        says_which = axis.is_in_cell_with(axis.has(Trait.ASYNC | Trait.WAIT))
        is_reduction = axis.has(Trait.REDUCES) & ~self._is_on_device & ~says_which
        buckets = np.flatnonzero(is_reduction & (axis.start < phase_ends))
        groups = axis.spans["group"][buckets] + 1
        in_forward = self._is_in_forward[buckets]
        share_in_forward = np.bincount(groups, in_forward) / np.bincount(groups).clip(min=1)
        is_of_gradients = ~in_forward & (share_in_forward[groups] < _MIN_SHARE_IN_FORWARD)
        is_beside = axis.spans["tid"][buckets] != axis.cells.tid[axis.cell[buckets]]
        is_beside |= axis.has(Trait.RANGE)[buckets]
        buckets = buckets[is_of_gradients & is_beside]
        buckets = buckets[np.lexsort((axis.spans["group"][buckets], phase_ends[buckets]))]

        next_is_in_same_phase = np.diff(phase_ends[buckets]) == 0
        next_is_in_same_group = np.diff(axis.spans["group"][buckets]) == 0
        is_early = np.zeros(len(phase_ends), bool)
        is_early[buckets[:-1][next_is_in_same_phase & next_is_in_same_group]] = True
        return is_early

    def _transfer(self, is_counted: Array) -> Array:
        """For each span, the nanoseconds of it that are transfer."""
        transfer = np.zeros(len(is_counted))
        transfer[is_counted] = transfer_ns(self._axis.spans.compress(is_counted))
        return transfer

    def _visible_time(self, layers: list[_Layer], whole: Array) -> dict[str, Array]:
        """By the layers' names, the time that no higher layer covers."""
        visible: dict[str, Array] = defaultdict(lambda: np.zeros(len(whole)))
        ends = np.full(len(self._axis.end), LEFT_OUT)
        covered = np.zeros(len(whole))
        for layer in layers:
            if layer.has_span.any():
                np.maximum(ends, layer.ends, out=ends, where=layer.has_span)
                with_layer = np.minimum(self._exposed(ends), whole)
                visible[layer.name] += with_layer - covered
                covered = with_layer
        return visible

    def _exposed(self, ends: Array) -> Array:
        """As `Axis.covered`, but a kernel that communicates counts only while no other runs."""
        axis = self._axis
        communicates = self._is_kernel_communication
        if not communicates.any():
            return axis.covered(ends)
        with_kernels = np.where(axis.part == Part.KERNEL, axis.end, ends)
        kernels_and_the_rest = np.where(communicates, LEFT_OUT, with_kernels)
        communication_alone = axis.covered(with_kernels) - axis.covered(kernels_and_the_rest)
        the_rest = axis.covered(np.where(communicates, LEFT_OUT, ends))
        return np.asarray(the_rest + communication_alone)

    def _overlapped(self, is_beside: Array, blocks_pause: Array, blocked: Array) -> Array:
        """For each cell, the time in which it communicates and is not blocked by that."""
        axis = self._axis
        may_overlap = is_beside | self._is_kernel_communication
        if not may_overlap.any():
            return np.zeros(len(blocked))
        communicating = axis.covered(axis.ends_of(self._is_communication))
        overlapped = communicating - blocked - axis.covered(axis.ends_of(blocks_pause))
        return np.asarray(overlapped.clip(0, axis.covered(axis.ends_of(may_overlap))))


def _without_background_pauses(cells: Cells, spans: Array) -> Array:
    """Leaves out other threads' checkpoints and evaluations, beside which training goes on."""
    pauses = np.flatnonzero((spans["part"] == Part.CHECKPOINT) | (spans["part"] == Part.EVALUATION))
    is_background = spans["tid"][pauses] != cells.tid[cells.index_of(spans[pauses])]
    return np.delete(spans, pauses[is_background]) if is_background.any() else spans


def _inferred_optimizer_spans(spans: Array) -> Array:
    """The optimizer's span at the end of each step that was inferred from it."""
    updates = spans.compress(spans["traits"] & Trait.INFERRED > 0)
    updates["start"] = updates["end"] - updates["update_ns"]
    updates["part"] = Part.OPTIMIZER
    return updates


def _evaluation_fillers(cells: Cells, spans: Array) -> Array:
    """A span over each gap between steps that has an evaluation, whose passes are only a part."""
    passes = spans.compress(spans["part"] == Part.EVALUATION)
    cell = cells.index_of(passes)
    in_gap = np.flatnonzero((cell >= 0) & (passes["end"] <= cells.start[cell]))
    filled, firsts = np.unique(cell[in_gap], return_index=True)
    fillers = passes[in_gap[firsts]]
    fillers["start"] = cells.gap_start[filled]
    fillers["end"] = cells.start[filled]
    fillers["traits"] |= Trait.FILLER
    return fillers


def _rollout_fillers(cells: Cells, spans: Array) -> Array:
    """A span from each cell's first generating pass to its last, between which it samples."""
    passes = spans.compress(spans["part"] == Part.ROLLOUT)
    _, firsts, filler = np.unique(cells.index_of(passes), return_index=True, return_inverse=True)
    fillers = passes[firsts]
    np.minimum.at(fillers["start"], filler, passes["start"])
    np.maximum.at(fillers["end"], filler, passes["end"])
    fillers["traits"] |= Trait.FILLER
    return fillers
