"""Makes one raw batch of the shipments of many rings.

A call of NumPy costs much the same for one ring's events as for a host's, so each is made once.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ticktrace._shared import layout
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, EventFlag, EventKind
from ticktrace_shipper import anchors
from ticktrace_shipper.stream import Shipment

# These two are `layout.EVENT` and `layout.COLLECTIVE`.
_RING_EVENT = np.dtype(
    [
        ("start", "u8"),
        ("payload", "u8"),
        ("step", "i8"),
        ("name", "u4"),
        ("category", "u4"),
        ("tid", "u4"),
        ("text_at", "u4"),
        ("text_size", "u4"),
        ("kind", "u1"),
        ("flags", "u1"),
        ("checksum", "u2"),
    ]
)
_COLLECTIVE = np.dtype([("mark", "u1"), ("group", "u4"), ("seq", "i8"), ("bytes", "i8")])


def to_batch(shipments: Sequence[Shipment]) -> Batch:
    """Returns a batch with a stream for each shipment. A string that they share is in it once.

    Raises ValueError, among others, if any ring is damaged.
    """
    return _BatchBuilder(shipments).build()


class _BatchBuilder:
    """The events of some shipments in one array, and the batch's columns as they are filled."""

    def __init__(self, shipments: Sequence[Shipment]) -> None:
        self._shipments = shipments
        self._rings = [shipment.ring for shipment in shipments]
        self._strings = StringTable()
        self._events = np.frombuffer(b"".join([each.events for each in shipments]), _RING_EVENT)
        counts = [len(each.events) // layout.EVENT_SIZE for each in shipments]
        self._bounds = np.cumsum([0, *counts])  # of each ring's events
        self._ring_rows = np.repeat(np.arange(len(shipments)), counts)  # of each event
        self._columns = {
            name: self._events[name].copy()
            for name in ("start", "payload", "step", "kind", "flags")
        }
        for name in ("args", *rows.COLLECTIVE_COLUMNS):
            self._columns[name] = np.zeros(len(self._events), rows.RAW_EVENT[name])

        # What is left to read of each event's text lies between these positions.
        self._text = b"".join([each.text for each in shipments])
        self._text_starts, self._text_ends = self._locate_texts()

    def build(self) -> Batch:
        self._fill_indexes()
        self._fill_names("name")
        self._fill_names("category")
        self._fill_collectives()
        self._fill_arguments()
        threads = self._fill_threads()
        lines = self._fill_anchors()
        streams = self._reports()
        events = Columns(rows.RAW_EVENT, self._columns)
        return Batch(self._strings.table(), streams, threads, events, lines)

    def _locate_texts(self) -> tuple[Array, Array]:
        """Returns where each event's text begins and ends in the joined text."""
        ring_sizes = np.array([len(each.text) for each in self._shipments])
        origins = np.array([each.text_at for each in self._shipments], np.uint32)
        offsets = self._events["text_at"] - origins[self._ring_rows]  # This wraps, as they do.
        sizes = self._events["text_size"].astype(np.int64)
        is_outside = offsets + sizes > ring_sizes[self._ring_rows]
        if is_outside.any() or sizes.sum() > len(self._text):
            raise ValueError("its events have more text than it holds")
        starts = (ring_sizes.cumsum() - ring_sizes)[self._ring_rows] + offsets
        return starts, starts + sizes

    def _fill_indexes(self) -> None:
        first_indexes = np.array([each.first_index for each in self._shipments])
        shifts = first_indexes - self._bounds[:-1]
        indexes = np.arange(len(self._events)) + shifts[self._ring_rows]
        indexes[self._columns["kind"] == EventKind.OPEN] = 0
        self._columns["index"] = indexes

    def _fill_names(self, column: str) -> None:
        """A name that is not in the ring's table of names leads its event's text."""
        offsets = self._events[column]
        distinct, of_event = _distinct_pairs(self._ring_rows, offsets)
        names = [self._rings[row].names.get(offset, "") for row, offset in distinct]
        numbers = self._numbers_of(names)[of_event]
        for position in (offsets == layout.INLINE_NAME).nonzero()[0].tolist():
            end = self._text_ends[position]
            text = self._text[self._text_starts[position] : end]
            name, _, rest = text.partition(layout.INLINE_END)
            numbers[position] = self._strings(name.decode(errors="ignore"))
            self._text_starts[position] = end - len(rest)
        self._columns[column] = numbers

    def _fill_collectives(self) -> None:
        """Takes the numbers that begin each collective's text."""
        text = np.frombuffer(self._text, np.uint8)
        (candidates,) = (self._text_ends - self._text_starts >= _COLLECTIVE.itemsize).nonzero()
        positions = candidates[text[self._text_starts[candidates]] == layout.COLLECTIVE_MARK]
        if not len(positions):
            return
        at_every_byte = np.ndarray(
            len(text) - _COLLECTIVE.itemsize + 1, f"V{_COLLECTIVE.itemsize}", text, strides=(1,)
        )
        numbers = at_every_byte[self._text_starts[positions]].view(_COLLECTIVE)
        self._text_starts[positions] += _COLLECTIVE.itemsize

        distinct, of_event = _distinct_pairs(self._ring_rows[positions], numbers["group"])
        groups = [self._rings[row].group(offset) for row, offset in distinct]
        self._columns["group"][positions] = self._numbers_of(groups)[of_event]
        self._columns["seq"][positions] = numbers["seq"]
        self._columns["bytes"][positions] = numbers["bytes"]
        self._columns["flags"][positions] |= EventFlag.SHORT_ARGS

    def _fill_arguments(self) -> None:
        (positions,) = (self._text_starts < self._text_ends).nonzero()
        starts = self._text_starts[positions].tolist()
        ends = self._text_ends[positions].tolist()
        joined = self._text
        texts = [joined[start:end] for start, end in zip(starts, ends, strict=True)]
        number_of = {text: self._strings(_as_object(text)) for text in dict.fromkeys(texts)}
        args = self._columns["args"]
        args[positions] = list(map(number_of.__getitem__, texts))
        kinds = self._columns["kind"]
        is_half = (kinds == EventKind.FLOW_START) | (kinds == EventKind.FLOW_END)
        self._columns["key"] = args * is_half  # A half's only argument is its key.

    def _fill_threads(self) -> Array:
        """Returns the table of the events' threads, and points the events into it."""
        distinct, self._columns["thread"] = _distinct_pairs(self._ring_rows, self._events["tid"])
        threads = np.zeros(len(distinct), rows.THREAD)
        threads["stream"] = [row for row, _ in distinct]
        threads["pid"] = [self._rings[row].identity["pid"] for row, _ in distinct]
        threads["tid"] = [tid for _, tid in distinct]
        names = [self._rings[row].thread_names.get(tid, "") for row, tid in distinct]
        threads["name"] = self._numbers_of(names)
        return threads

    def _fill_anchors(self) -> Array:
        """Returns the table of the lines that the events need, and points the events into it."""
        columns = self._columns
        starts = columns["start"]
        ends = np.where(columns["kind"] == EventKind.SPAN, columns["payload"], starts)
        start_lines = np.empty(len(starts), np.intp)
        end_lines = np.empty(len(starts), np.intp)
        extents = pairwise(self._bounds.tolist())
        for shipment, (first, stop) in zip(self._shipments, extents, strict=True):
            locate = shipment.anchors.locate
            end_ticks = ends[first:stop]
            end_lines[first:stop] = located = locate(end_ticks)
            start_lines[first:stop] = locate(starts[first:stop], ends=(located, end_ticks))

        # From here on, all rings' lines are numbered in one row, without the old ones at the front.
        tables = [shipment.anchors.in_order for shipment in self._shipments]
        skipped = np.array(list(map(len, tables)))
        np.minimum.at(skipped, self._ring_rows, np.minimum(start_lines, end_lines))
        tables = [table[count:] for table, count in zip(tables, skipped.tolist(), strict=True)]
        first_lines = np.cumsum([0, *map(len, tables)])
        shifts = (first_lines[:-1] - skipped)[self._ring_rows]
        start_lines += shifts
        end_lines += shifts
        is_used = np.zeros(first_lines[-1], bool)
        is_used[start_lines] = True
        is_used[end_lines] = True
        new_numbers = is_used.cumsum() - 1
        columns["start_anchor"] = new_numbers[start_lines]
        columns["end_anchor"] = new_numbers[end_lines]
        return anchors.lines(rows.concat_rows(tables), is_used.nonzero()[0])

    def _reports(self) -> Array:
        """Returns the table of streams, whose rows are their heartbeats."""
        reports = [
            each.report | rows.identity_columns(each.ring.identity, self._strings)
            for each in self._shipments
        ]
        names = rows.STREAM.names or ()
        return np.array([tuple(map(report.__getitem__, names)) for report in reports], rows.STREAM)

    def _numbers_of(self, texts: list[str]) -> Array:
        return np.array(list(map(self._strings, texts)), np.uint32)


def _distinct_pairs(ring_rows: Array, values: Array) -> tuple[list[tuple[int, int]], Array]:
    """Returns each distinct pair of a ring and a 32-bit value, and which of them each event has."""
    keys, of_event = np.unique(ring_rows << 32 | values, return_inverse=True)
    return [divmod(key, 1 << 32) for key in keys.tolist()], of_event


def _as_object(text: bytes) -> str:
    """Returns an event's arguments. A collective's further ones come without their braces."""
    arguments = text.decode(errors="replace")
    return f"{{{arguments[1:]}}}" if arguments[0] == "," else arguments
