"""Holds a job's spans until their steps are complete, and then closes those steps as rows.

A step's own span does not complete it, since a device's spans come later. So on a device a step is
closed when the device has gone on to a later one. A span that comes later still revises the row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import spans as span_table
from ticktrace_analysis.model.arrays import INT64_MAX, run_starts
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_analysis.summaries import resource_samples, samples
from ticktrace_analysis.summaries.cells import Cells, is_step
from ticktrace_analysis.summaries.step_rows import sum_up
from ticktrace_analysis.summaries.stream_table import NO_INDEX, StreamTable
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventFlag, EventKind
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import STEP, StepFlag, Steps

_MAX_DEVICE_LAG_STEPS = 64
_MIN_CHUNKS_TO_MERGE = 32
_SPANS_IN_MERGED_CHUNK = 10_000
_SPANS_AT_ONCE = 200_000  # More would only fall out of the processor's caches.


@dataclass(eq=False)
class Chunk:
    """Spans that came together. Each has its `stream`'s slot, and its `position` in a batch."""

    spans: SparseTable
    # What the pipeline keeps beside them.
    batch: Batch | None = None
    offsets: dict[int, int] = field(default_factory=dict)  # by partition: its first record's
    came_at: float = 0.0

    @cached_property
    def _run_ends(self) -> tuple[Array, Array]:
        """Each run of one stream's spans: its slot, and its highest index as it was at first."""
        firsts = np.flatnonzero(run_starts(self.spans["stream"]))
        return self.spans["stream"][firsts], np.maximum.reduceat(self.spans["index"], firsts)

    def from_indexes(self, first_indexes: Array) -> Array | None:
        """Whether each span is at or after its slot's index; or quickly None, if none is."""
        slots, last_indexes = self._run_ends
        if not (last_indexes >= first_indexes.take(slots)).any():
            return None
        return np.asarray(self.spans["index"] >= first_indexes.take(self.spans["stream"]))


class Closed(NamedTuple):
    """Rows that have been closed or revised, in the order of their streams and starts."""

    steps: Steps
    is_whole: Array  # No event of the row is missing.


def read_spans(batch: Batch, positions: Array, streams: StreamTable, slots: Array) -> SparseTable:
    """The finished spans and the steps' samples among these events. `slots` is by stream row."""
    events = batch.events
    kinds = events["kind"].take(positions)
    counters = np.flatnonzero(kinds == EventKind.COUNTER)
    sample = np.zeros(len(positions), np.uint8)
    sample[counters] = samples.read(batch, positions[counters])
    is_finished = events["flags"].take(positions) & EventFlag.UNFINISHED == 0
    chosen = np.flatnonzero(((kinds == EventKind.SPAN) & is_finished) | (sample > 0))

    positions = positions.take(chosen)
    spans = span_table.read(batch, positions, streams.text_number)
    sample = sample.take(chosen)
    is_stepless_step = (spans["part"] == Part.STEP) & (spans["step"] < 0)
    spans = spans.replace(
        stream=slots[batch.threads["stream"]].take(events["thread"].take(positions)),
        part=np.where(is_stepless_step | (sample > 0), Part.NONE, spans["part"]),
        sample=sample,
    )
    counters = np.flatnonzero(sample == samples.Sample.RESOURCE)
    return resource_samples.with_values(batch, spans, counters)


def is_counted(spans: SparseTable) -> Array:
    """Whether each span has a bearing on its step's row."""
    return np.asarray((spans["part"] != Part.NONE) | (spans["sample"] > 0))


class OpenSteps:
    """The spans of a job's trainers that may still be needed."""

    def __init__(self, streams: StreamTable) -> None:
        self.chunks: list[Chunk] = []  # oldest first
        self._streams = streams

    def add(self, chunk: Chunk) -> None:
        """Takes spans that have not come before, and that the streams' `seen` has by now."""
        spans = chunk.spans
        if not len(spans):
            return
        self.chunks.append(chunk)
        streams = self._streams
        slot = spans["stream"]
        np.maximum.at(streams["next_index"], slot, spans["index"] + 1)
        is_on_device = spans["traits"] & Trait.ON_DEVICE > 0
        streams["uses_device"][slot[is_on_device]] = True
        streams["is_due"][slot[is_step(spans) | is_on_device]] = True

        began_earlier = spans["start"] < streams["closed_end_ns"].take(slot)
        lags = is_on_device & (spans["step"] == streams["closed_number"].take(slot))
        late = np.flatnonzero((began_earlier | lags) & is_counted(spans))
        # A span that has begun early may have the number of the step that is open.
        late = late[spans["step"][late] != streams["closed_number"][slot[late]] + 1]
        late = late[streams["last_closed"][slot[late]] != NO_INDEX]
        streams["needs_revision"][slot[late]] = True

    def close(self, is_final: Array, must_wait: Array) -> Closed:
        """Closes the steps that are complete. Both arguments are by slot.

        Where `is_final`, no more spans are to be waited for. Where `must_wait`, nothing is closed.
        """
        streams = self._streams
        is_due = (streams["is_due"] | streams["needs_revision"]).astype(bool)
        is_due |= is_final & streams["is_unfinished"].astype(bool)
        is_due &= ~must_wait
        closed = [self._close(spans, is_final) for spans in self._spans_of(is_due)]
        for name in ("is_due", "needs_revision"):
            streams[name][is_due] = False
        streams["summed_below"][is_due] = streams["next_index"][is_due]
        is_whole = np.concatenate([np.zeros(0, bool), *(each.is_whole for each in closed)])
        return Closed(Steps.join([each.steps for each in closed]), is_whole)

    def keep_from(self, first_indexes: Array) -> None:
        """Lets go of the spans below these indexes, which are by slot, as far as that pays."""
        kept = []
        for chunk in self.chunks:
            is_needed = chunk.from_indexes(first_indexes)
            if is_needed is None:
                continue
            needed_count = np.count_nonzero(is_needed)
            if 0 < needed_count < len(chunk.batch.events if chunk.batch else is_needed) // 4:
                _shrink(chunk, is_needed)
            if needed_count:
                kept.append(chunk)
        self.chunks = kept

    def merge_older_than(self, came_before: float) -> None:
        """Makes one chunk of many small ones, as a long step leaves. They lose their batches."""
        old = list(takewhile(lambda chunk: chunk.came_at < came_before, self.chunks))
        large = list(takewhile(lambda chunk: len(chunk.spans) >= _SPANS_IN_MERGED_CHUNK, old))
        small = old[len(large) :]
        if len(small) < _MIN_CHUNKS_TO_MERGE:
            return
        offsets = {part: offset for each in small[::-1] for part, offset in each.offsets.items()}
        merged = Chunk(
            SparseTable.join([each.spans for each in small]), None, offsets, small[0].came_at
        )
        self.chunks[len(large) : len(old)] = [merged]

    def give_up_oldest(self) -> None:
        """Lets go of the oldest chunk. The steps that needed it will not be whole."""
        spans = self.chunks.pop(0).spans
        np.maximum.at(self._streams["intact_from"], spans["stream"], spans["index"] + 1)

    def remove(self, slots: Array) -> None:
        """Lets go of all spans of these streams."""
        is_kept = np.ones(len(self._streams.keys), bool)
        is_kept[slots] = False
        for chunk in self.chunks:
            chunk.spans = chunk.spans.where(is_kept.take(chunk.spans["stream"]))
        self.chunks = [chunk for chunk in self.chunks if len(chunk.spans)]

    def span_count(self) -> int:
        """How many spans it holds."""
        return sum(len(chunk.spans) for chunk in self.chunks)

    def _spans_of(self, is_due: Array) -> Iterator[SparseTable]:
        """Yields what closing needs of these streams, some streams at a time."""
        streams = self._streams
        if not is_due.any():
            return
        first_indexes = np.where(
            streams["needs_revision"], streams["revisable_from"], streams["last_closed"]
        )
        first_indexes[~is_due] = INT64_MAX
        parts = []
        for chunk in self.chunks:
            is_needed = chunk.from_indexes(first_indexes)
            if is_needed is not None:
                parts.append(chunk.spans.where(is_needed & is_counted(chunk.spans)))
        if not parts:
            return
        spans = SparseTable.join(parts)
        if len(spans) <= _SPANS_AT_ONCE:
            yield spans
            return
        share_of_slot = np.cumsum(np.bincount(spans["stream"])) // _SPANS_AT_ONCE
        shares = share_of_slot.take(spans["stream"])
        for share in np.unique(share_of_slot).tolist():
            yield spans.where(shares == share)

    def _close(self, spans: SparseTable, is_final: Array) -> Closed:
        if not is_step(spans).any():
            return Closed(Steps(), np.zeros(0, bool))
        streams = self._streams
        cells = Cells(spans)
        slot = cells.stream
        previous_index = self._previous_indexes(cells)
        seen_from = self._seen_from(cells)
        is_whole = seen_from <= previous_index.clip(min=0)
        cells.doubt_order(~is_whole)
        cell = cells.locate_spans()

        is_new = cells.index > streams["last_closed"].take(slot)
        is_complete = self._is_complete(cells, spans, cell) | is_final.take(slot)
        revision = np.where(is_new, 0, self._revisions(cells, spans, cell))
        is_chosen = (is_new & is_complete) | (revision > 0)
        streams["is_unfinished"][slot] = False
        streams["is_unfinished"][slot[is_new & ~is_complete]] = True
        if not is_chosen.any():
            return Closed(Steps(), np.zeros(0, bool))

        is_summed = np.append(is_chosen, False).take(cell)
        columns, collectives = sum_up(cells, spans.replace(cell=cell).where(is_summed))
        columns["flags"][is_whole & (previous_index == NO_INDEX)] |= StepFlag.FIRST
        columns |= {name: streams[name].take(slot) for name in ("rank", "attempt", "host")}
        columns |= {
            "stream": streams["id"].take(slot),
            "index": cells.index,
            "first_index": np.minimum(np.maximum(previous_index + 1, seen_from), cells.index),
            "stop_index": self._stop_indexes(cells),
            "revision": revision,
        }
        self._note_closed(cells, np.flatnonzero(is_new & is_complete), previous_index)
        rows = SparseTable.of(STEP, {name: column[is_chosen] for name, column in columns.items()})
        collectives = SparseTable.of(collectives.layout, collectives.arrays)
        return Closed(
            Steps(streams.texts, rows, collectives).with_used_strings(), is_whole[is_chosen]
        )

    def _previous_indexes(self, cells: Cells) -> Array:
        """For each cell, the index of the step span that its stream has recorded before it."""
        order = np.lexsort((cells.index, cells.stream))
        previous = np.empty(cells.count, np.int64)
        previous[order] = np.roll(cells.index[order], 1)
        firsts = order[run_starts(cells.stream)]
        last_closed = self._streams["last_closed"].take(cells.stream[firsts])
        previous[firsts] = np.where(last_closed < cells.index[firsts], last_closed, NO_INDEX)
        return previous

    def _seen_from(self, cells: Cells) -> Array:
        """For each cell, the first index from which all events up to its span are here."""
        streams = self._streams
        firsts = np.flatnonzero(run_starts(cells.stream))
        counts = np.diff(firsts, append=cells.count)
        bounds = [streams.seen.bounds[streams.keys[slot]] for slot in cells.stream[firsts].tolist()]
        seen_from = np.repeat([of_stream[0] for of_stream in bounds], counts)
        for first, count, of_stream in zip(firsts, counts, bounds, strict=True):
            if len(of_stream) > 2:
                own = slice(first, first + count)
                ranges = np.searchsorted(of_stream, cells.index[own], "right") - 1
                seen_from[own] = np.take(of_stream, ranges)
        return np.asarray(np.maximum(seen_from, streams["intact_from"].take(cells.stream)))

    def _stop_indexes(self, cells: Cells) -> Array:
        """An imported file is complete, so its last row stands for the rest of its events too."""
        streams = self._streams
        stop_index = cells.index + 1
        if streams["is_imported"].take(cells.stream).any():
            for last in _last_by_index(cells, np.arange(cells.count)).tolist():
                slot = cells.stream[last]
                bounds = streams.seen.bounds[streams.keys[slot]]
                if streams["is_imported"][slot] and len(bounds) == 2:
                    stop_index[last] = bounds[-1]
        return stop_index

    def _is_complete(self, cells: Cells, spans: SparseTable, cell: Array) -> Array:
        """Whether each cell is unlikely to get more spans."""
        streams = self._streams
        slot = cells.stream
        later_cells = np.searchsorted(slot, slot, "right") - np.arange(cells.count) - 1
        is_complete = later_cells >= streams["has_late_spans"].take(slot)

        uses_device = streams["uses_device"].take(slot) > 0
        if uses_device.any():
            on_device = np.flatnonzero(spans["traits"] & Trait.ON_DEVICE)
            reached = np.full(len(streams.keys), -1)  # by slot: the last cell that its device is in
            is_in_open_step = cell[on_device] < 0
            is_in_open_step &= (
                spans["step"][on_device] > streams["closed_number"][spans["stream"][on_device]]
            )
            reached_cells = np.where(is_in_open_step, cells.count, cell[on_device])
            np.maximum.at(reached, spans["stream"][on_device], reached_cells)
            is_passed = np.arange(cells.count) < reached.take(slot)
            is_complete &= ~uses_device | is_passed | (later_cells >= _MAX_DEVICE_LAG_STEPS)
        return np.asarray(is_complete)

    def _revisions(self, cells: Cells, spans: SparseTable, cell: Array) -> Array:
        """For each cell, the revision that its row would have if it is closed already; or 0."""
        streams = self._streams
        slot = cells.stream
        may_change = streams["needs_revision"].take(slot) > 0
        may_change &= (cells.index > streams["revisable_from"].take(slot)) & (
            cells.index <= streams["last_closed"].take(slot)
        )
        if not may_change.any():
            return np.zeros(cells.count, np.int64)
        last_index = np.zeros(cells.count + 1, np.int64)
        np.maximum.at(last_index, cell, spans["index"])
        has_changed = may_change & (last_index[:-1] >= streams["summed_below"].take(slot))
        revised = slot[has_changed]
        streams["has_late_spans"][revised] = streams["uses_device"][revised] == 0
        return np.asarray((last_index[:-1] - cells.index) * has_changed)

    def _note_closed(self, cells: Cells, closed: Array, previous_index: Array) -> None:
        """Takes the cells that are newly closed. A stream's last two stay revisable."""
        streams = self._streams
        lasts = _last_by_index(cells, closed)
        slot = cells.stream[lasts]
        has_closed_several = previous_index[lasts] != streams["last_closed"][slot]
        streams["revisable_from"][slot] = np.where(
            has_closed_several, previous_index[lasts - 1], streams["before_last_closed"][slot]
        )
        streams["before_last_closed"][slot] = previous_index[lasts]
        streams["last_closed"][slot] = cells.index[lasts]
        streams["closed_end_ns"][slot] = cells.end[lasts]
        streams["closed_number"][slot] = cells.number[lasts]


def _last_by_index(cells: Cells, chosen: Array) -> Array:
    """Of the chosen cells, each stream's with the highest index."""
    ordered = chosen[np.lexsort((-cells.index[chosen], cells.stream[chosen]))]
    return np.asarray(ordered[run_starts(cells.stream[ordered])])


def _shrink(chunk: Chunk, is_needed: Array) -> None:
    spans = chunk.spans.where(is_needed)
    if chunk.batch:
        chunk.batch = chunk.batch.select(spans["position"])
        spans = spans.replace(position=np.arange(len(spans)))
    chunk.spans = spans
