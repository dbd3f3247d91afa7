"""Divides each step among its parts, so that every moment counts once.

The spans of a cell are laid over each other in layers, and a moment belongs to the topmost layer
that covers it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import number_distinct
from ticktrace_analysis.model.parts import Part, Trait, is_pause
from ticktrace_analysis.model.spans import SPAN
from ticktrace_analysis.summaries.axis import LEFT_OUT, Axis
from ticktrace_analysis.summaries.cells import Cells
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import COLLECTIVE, STORED_PARTS

_COMPUTE = {
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
}
_PAUSES = (Part.EVALUATION, Part.COMPILE, Part.CHECKPOINT, Part.CAPTURE)  # from bottom to top
_MIN_SHARE_IN_FORWARD = (
    0.25  # of a step's reductions in a group: with so many, they are not of gradients
)


class _Layer(NamedTuple):
    name: str
    has_span: Array
    ends: Array  # up to which each span counts


class Accounting:
    """The spans of some cells, and what each of them means for its step's time."""

    def __init__(self, cells: Cells, spans: SparseTable) -> None:
        """Each span has its `cell`."""
        spans = _without_background_pauses(cells, spans)
        added = [
            _gaps(cells),
            _inferred_optimizer_spans(spans),
            _evaluation_fillers(cells, spans),
            _rollout_fillers(spans),
        ]
        axis = Axis(cells, SparseTable.join([spans, *added]), cells.gap_start)
        self._axis = axis
        self._is_on_device = axis.has(Trait.ON_DEVICE)
        self._is_filler = axis.has(Trait.FILLER)
        self._is_communication = axis.part >= Part.COLLECTIVE
        self._is_kernel_communication = self._is_communication & self._is_on_device
        self._is_compute = self._find_compute()
        self._is_rollout = (axis.part == Part.ROLLOUT) & ~self._is_filler
        is_forward = (self._is_compute & (axis.part == Part.FORWARD)) | self._is_rollout
        self._is_in_forward = axis.start < axis.reach(is_forward)
        self._phase_ends = axis.reach(
            self._is_compute | self._is_rollout | (axis.part == Part.DATA)
        )
        self._is_beside = axis.has(Trait.ASYNC) | self._find_early_buckets()
        self._is_blocking = self._is_communication & ~self._is_beside
        self._pause_ends = axis.reach(is_pause(axis.part))

    def divide(self) -> dict[str, Array]:
        """For each of `STORED_PARTS`, "duration" and "overlapped", its nanoseconds in each cell."""
        axis = self._axis
        whole = axis.covered(axis.ends_of(axis.part == Part.STEP))
        ns = self._visible_time([*self._pause_layers(), *self._training_layers()], whole)
        ns["other"] = whole - sum(ns.values())
        return {part: ns[part] for part in STORED_PARTS} | {
            "duration": whole,
            "overlapped": np.minimum(self._overlapped(ns["blocked"]), whole),
        }

    def collectives(self) -> tuple[SparseTable, Array]:
        """The collectives and messages, each with the waits for it; and the cell of each."""
        axis = self._axis
        calls = np.flatnonzero(self._is_communication)
        cell = axis.cell.take(calls)
        columns = {name: axis.column(name, calls) for name in ("group", "seq", "bytes")}
        columns["traits"] = axis.traits.take(calls)
        columns["traits"][self._is_in_forward.take(calls)] |= Trait.IN_FORWARD
        columns["traits"][self._precedes_backward(calls)] |= Trait.BEFORE_BACKWARD
        starts = axis.column("start", calls)
        columns["offset_ns"] = starts - axis.cells.start.take(cell)
        columns["duration_ns"] = axis.column("end", calls) - starts
        columns |= self._blocking_columns(calls)

        owner = _owners(cell, columns)
        waits = np.flatnonzero(owner != np.arange(len(calls)))
        for name in columns.keys() & {"blocking_ns", "paused_ns"}:
            np.add.at(columns[name], owner[waits], columns[name][waits])
        if "pause" in columns:
            np.maximum.at(columns["pause"], owner[waits], columns["pause"][waits])
        kept = np.delete(np.arange(len(calls)), waits)
        return SparseTable(COLLECTIVE, len(calls), **columns).take(kept), cell.take(kept)

    def _precedes_backward(self, calls: Array) -> Array:
        """Whether each is a reduction that lies between the starts of two backward passes."""
        axis = self._axis
        passes = np.flatnonzero(self._is_compute & (axis.part == Part.BACKWARD))
        cells = np.r_[-1, axis.cell.take(passes), -1]
        earlier = np.searchsorted(passes, calls)
        cell = axis.cell.take(calls)
        is_between = (cells.take(earlier) == cell) & (cells.take(earlier + 1) == cell)
        return np.asarray(is_between & (axis.traits.take(calls) & Trait.REDUCES > 0))

    def _blocking_columns(self, calls: Array) -> dict[str, Array]:
        """For how long each blocks, and how much of that is in which pause."""
        axis = self._axis
        ends = np.where(self._is_blocking.take(calls), axis.end.take(calls), LEFT_OUT)
        columns = {"blocking_ns": axis.added(calls, ends)}
        pause_ends = self._pause_ends.take(calls)
        if (axis.start.take(calls) < pause_ends).any():
            columns["paused_ns"] = axis.added(calls, np.minimum(ends, pause_ends))
            columns["pause"] = np.zeros(len(calls), np.uint8)
            for part in _PAUSES:
                is_inside = (axis.start < axis.reach(axis.part == part)).take(calls)
                columns["pause"][is_inside & (columns["paused_ns"] > 0)] = part
        return columns

    def _pause_layers(self) -> list[_Layer]:
        """From top to bottom."""
        axis = self._axis
        if not is_pause(axis.part).any():
            return []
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

    def _training_layers(self) -> list[_Layer]:
        """From top to bottom. Work that begins beside a collective is on top of it."""
        axis = self._axis
        phase_ends = self._phase_ends
        on_host = self._is_blocking & ~self._is_on_device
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

    def _find_early_buckets(self) -> Array:
        """The reductions beside a backward pass but the last, which is all that it waits for.

        This is for traces that do not say which collectives are asynchronous, such as a profiler's.
        """
        axis = self._axis
        phase_ends = self._phase_ends
        says_which = axis.is_in_cell_with(axis.has(Trait.ASYNC | Trait.WAIT))
        is_reduction = axis.has(Trait.REDUCES) & ~self._is_on_device & ~says_which
        buckets = np.flatnonzero(is_reduction & (axis.start < phase_ends))
        groups = number_distinct(axis.cell[buckets], axis.column("group", buckets))
        in_forward = self._is_in_forward[buckets]
        share_in_forward = np.bincount(groups, in_forward) / np.bincount(groups).clip(min=1)
        is_of_gradients = ~in_forward & (share_in_forward[groups] < _MIN_SHARE_IN_FORWARD)
        is_beside = axis.column("tid", buckets) != axis.cells.tid[axis.cell[buckets]]
        is_beside |= axis.has(Trait.RANGE)[buckets]
        groups = groups[is_of_gradients & is_beside]
        buckets = buckets[is_of_gradients & is_beside]
        order = np.lexsort((groups, phase_ends[buckets]))
        buckets = buckets[order]

        next_is_in_same_phase = np.diff(phase_ends[buckets]) == 0
        next_is_in_same_group = np.diff(groups[order]) == 0
        is_early = np.zeros(len(phase_ends), bool)
        is_early[buckets[:-1][next_is_in_same_phase & next_is_in_same_group]] = True
        return is_early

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

    def _overlapped(self, blocked: Array) -> Array:
        """For each cell, the time in which it communicates and is not blocked by that."""
        axis = self._axis
        may_overlap = self._is_beside | self._is_kernel_communication
        if not may_overlap.any():
            return np.zeros(len(blocked))
        blocks_pause = self._is_blocking & (axis.start < self._pause_ends)
        communicating = axis.covered(axis.ends_of(self._is_communication))
        overlapped = communicating - blocked - axis.covered(axis.ends_of(blocks_pause))
        return np.asarray(overlapped.clip(0, axis.covered(axis.ends_of(may_overlap))))


def _owners(cell: Array, columns: dict[str, Array]) -> Array:
    """For each call its own position; for a wait, that of its collective or else of the first."""
    owner = np.arange(len(cell))
    is_paired = (columns["traits"] & (Trait.ASYNC | Trait.WAIT) > 0) & (columns["seq"] >= 0)
    paired = np.flatnonzero(is_paired)
    if len(paired):
        ids = number_distinct(cell[paired], columns["group"][paired], columns["seq"][paired])
        is_wait = columns["traits"][paired] & Trait.WAIT > 0
        firsts = np.full(ids.max() + 1, 2 * len(cell))
        np.minimum.at(firsts, ids, paired + is_wait * len(cell))  # A collective beats any wait.
        owner[paired[is_wait]] = firsts[ids[is_wait]] % len(cell)
    return owner


def _without_background_pauses(cells: Cells, spans: SparseTable) -> SparseTable:
    """Leaves out other threads' checkpoints and evaluations, beside which training goes on."""
    is_background = (spans["part"] == Part.CHECKPOINT) | (spans["part"] == Part.EVALUATION)
    pauses = np.flatnonzero(is_background)
    is_background[pauses] = spans["tid"][pauses] != cells.tid[spans["cell"][pauses]]
    return spans.where(~is_background)


def _made_up(part: int, cell: Array, start: Array, end: Array, traits: int = 0) -> SparseTable:
    """Spans that nobody has recorded."""
    kinds = {"part": np.full(len(cell), part), "traits": np.full(len(cell), traits)}
    return SparseTable(SPAN, len(cell), cell=cell, start=start, end=end, **kinds)


def _gaps(cells: Cells) -> SparseTable:
    """The time between each step and the one before it, as step spans of the later one."""
    cell = np.flatnonzero(cells.gap_start < cells.start)
    return _made_up(Part.STEP, cell, cells.gap_start[cell], cells.start[cell])


def _inferred_optimizer_spans(spans: SparseTable) -> SparseTable:
    """The optimizer's span at the end of each step that was inferred from it."""
    steps = spans.where(spans["traits"] & Trait.INFERRED > 0)
    return _made_up(Part.OPTIMIZER, steps["cell"], steps["end"] - steps["update_ns"], steps["end"])


def _evaluation_fillers(cells: Cells, spans: SparseTable) -> SparseTable:
    """A span over each gap between steps that has an evaluation, whose passes are only a part."""
    passes = spans.where(spans["part"] == Part.EVALUATION)
    cell = np.unique(passes["cell"][passes["end"] <= cells.start[passes["cell"]]])
    return _made_up(Part.EVALUATION, cell, cells.gap_start[cell], cells.start[cell], Trait.FILLER)


def _rollout_fillers(spans: SparseTable) -> SparseTable:
    """A span from each cell's first generating pass to its last, between which it samples."""
    passes = spans.where(spans["part"] == Part.ROLLOUT)
    cell, firsts, filler = np.unique(passes["cell"], return_index=True, return_inverse=True)
    start = passes["start"][firsts]
    end = passes["end"][firsts]
    np.minimum.at(start, filler, passes["start"])
    np.maximum.at(end, filler, passes["end"])
    return _made_up(Part.ROLLOUT, cell, start, end, Trait.FILLER)
