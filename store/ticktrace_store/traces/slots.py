"""Sorts more rows than fit in memory into slots of time, by way of a file."""

from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array, positions_by_key
from ticktrace_store.traces.trace import TimeSlot

SLOT_BYTES = 64 << 20  # about what a slot's rows take in memory, with all the store's columns
_SAMPLES_IN_SLOT = 256
_ROW_BYTES = 192  # of a row, besides its arguments
_SAMPLED_COLUMNS = ["kind", "start_ns", "duration_ns", "host", "rank", "peer_host", "peer_rank"]
_MIN_INT64 = -(1 << 63)
_MAX_INT64 = (1 << 63) - 1


class TimeSample:
    """A row for every so many bytes, which tells where to cut the time into slots of one size."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._size_bytes = 0

    def add(self, rows: pa.Table) -> None:
        """Takes rows in any order."""
        sizes = np.asarray(pc.binary_length(rows["args"])) + _ROW_BYTES
        totals = self._size_bytes + np.cumsum(np.r_[0, sizes])
        self._size_bytes = int(totals[-1])
        times_sampled = np.diff(totals * _SAMPLES_IN_SLOT // SLOT_BYTES)
        positions = np.repeat(np.arange(len(rows)), times_sampled)
        if len(positions):
            self._tables.append(rows.select(_SAMPLED_COLUMNS).take(positions))

    def cuts_ns(self, align: Callable[[pa.Table], pa.Table]) -> Array:
        """The times at which a new slot begins, once the rows have been moved by `align`."""
        if self._size_bytes <= SLOT_BYTES:
            return np.zeros(0, np.int64)
        starts_ns = np.sort(align(pa.concat_tables(self._tables))["start_ns"])
        return np.unique(starts_ns[_SAMPLES_IN_SLOT::_SAMPLES_IN_SLOT])


class SlotFile:
    """Takes rows in any order, and then gives them back a slot at a time."""

    def __init__(self, file: IO[bytes], cuts_ns: Array) -> None:
        self._file = file
        self._cuts_ns = cuts_ns
        self._size_bytes = 0
        # For each slot, the offset and the size of each of its tables in the file.
        self._places: list[list[tuple[int, int]]] = [[] for _ in range(len(cuts_ns) + 1)]

    def add(self, rows: pa.Table, second_times: tuple[Array, Array] | None = None) -> None:
        """Puts each row into the slot of its start.

        `second_times` has the positions of some rows, and for each a time whose slot gets it too.
        """
        slots = np.searchsorted(self._cuts_ns, rows["start_ns"], "right")
        positions = np.arange(len(rows))
        if second_times:
            others, other_ns = second_times
            other_slots = np.searchsorted(self._cuts_ns, other_ns, "right")
            is_elsewhere = other_slots != slots[others]
            slots = np.r_[slots, other_slots[is_elsewhere]]
            positions = np.r_[positions, others[is_elsewhere]]
        for slot, own in positions_by_key(slots).items():
            data = _encode(rows if len(own) == len(positions) else rows.take(positions[own]))
            self._file.write(data)
            self._places[slot].append((self._size_bytes, len(data)))
            self._size_bytes += len(data)

    def slots(self, progress: Callable[[int, int], None]) -> Iterator[TimeSlot]:
        """Yields the slots that have rows, in the order of time. Their rows are not sorted."""
        bounds_ns = [_MIN_INT64, *self._cuts_ns.tolist(), _MAX_INT64]
        for slot, places in enumerate(self._places):
            if places:
                rows = pa.concat_tables(self._read(*place) for place in places)
                yield TimeSlot(rows, bounds_ns[slot], bounds_ns[slot + 1])
            progress(slot + 1, len(self._places))

    def _read(self, offset: int, size: int) -> pa.Table:
        self._file.seek(offset)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(self._file.read(size), options=options).read_all()


def _encode(rows: pa.Table) -> pa.Buffer:
    buffer = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(buffer, rows.schema, options=options) as writer:
        writer.write_table(rows)
    return buffer.getvalue()
