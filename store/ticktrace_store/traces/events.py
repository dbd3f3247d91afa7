"""Turns a trace's rows into NumPy columns that are sorted by thread and time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import KIND_NAMES, Array, EventKind
from ticktrace_store.traces.trace import TimeSlot, Trace
from ticktrace_store.traces.tracks import ThreadInfo

_NULL = -1
_KEY_BITS = 63
# The columns that a flow's row also has for its start, with "peer_" before the name.
_PEER_COLUMNS = ("stream", "rank", "host", "pid", "tid", "thread")


class SortedEvents:
    """A trace's events, as columns: `thread`, `kind`, `ns`, `duration`, `value`, `step`, `flags`.

    The rows of flow halves are left out. Instead, the row of each paired flow becomes two points,
    of kind FLOW_START and FLOW_END, whose `value` is the flow's number. A null is -1.
    """

    def __init__(self, trace: Trace, slot: TimeSlot | None = None) -> None:
        """Takes the trace's rows, or those of one of its slots."""
        self._rows = slot.rows if slot else trace.rows
        self._capture_owners = _capture_owners(trace)
        kind_codes, kind_names = _codes_and_texts(self._rows["kind"])
        row_kinds = np.array(list(map(KIND_NAMES.index, kind_names)), np.uint8).take(kind_codes)
        plain_rows = np.flatnonzero(row_kinds <= EventKind.PROBE)
        flow_rows = np.flatnonzero(row_kinds == EventKind.FLOW)

        # Until they are sorted, the plain events come first, then all starts, and then all ends.
        source_rows = np.r_[plain_rows, flow_rows, flow_rows]
        flow_starts = slice(len(plain_rows), len(plain_rows) + len(flow_rows))
        flow_ends = slice(flow_starts.stop, None)
        kind = row_kinds[source_rows]
        ns = _numbers(self._rows["start_ns"]).take(source_rows)
        duration = _numbers(self._rows["duration_ns"]).take(source_rows)
        value = _numbers(self._rows["value"]).take(source_rows)
        ns[flow_ends] += duration[flow_ends]
        for points, point_kind in (
            (flow_starts, EventKind.FLOW_START),
            (flow_ends, EventKind.FLOW_END),
        ):
            kind[points] = point_kind
            duration[points] = -1  # A point sorts after whatever starts at the same time.
            if not slot:
                value[points] = np.arange(1, len(flow_rows) + 1)

        threads = self._number_threads(source_rows, flow_starts)
        order = _sort_order(threads, ns, duration)
        self.thread = threads[order]
        if slot and len(flow_rows):  # A flow's other point may be in another slot.
            order = order[((ns >= slot.from_ns) & (ns < slot.until_ns))[order]]
            self.thread = np.cumsum(np.diff(threads[order], prepend=-1) > 0) - 1
        self._source_rows = source_rows[order]
        self.kind = kind[order]
        self.ns = ns[order]
        self.duration = duration[order]
        self.value = value[order]
        self.step = _numbers(self._rows["step"]).take(self._source_rows)
        self.flags = _numbers(self._rows["flags"]).take(self._source_rows)

    def text_column(self, name: str) -> tuple[Array, list[str]]:
        """Returns a code for each event, and the list of texts that the codes point into."""
        codes, texts = _codes_and_texts(self._rows[name])
        return codes[self._source_rows], texts

    def arguments(self) -> tuple[Array, pa.ChunkedArray]:
        """Returns a code for each event, and the column of bytes with the `args` of each code."""
        column = self._rows["args"]
        chunks = column.chunks
        if not (chunks and pa.types.is_dictionary(column.type)):
            chunks = [column.cast(pa.large_string()).combine_chunks().dictionary_encode()]
        # Most texts are in one chunk only, so merging the dictionaries would not be worth its time.
        codes = []
        first_code = 0
        for chunk in chunks:
            codes.append(np.asarray(chunk.indices) + first_code)
            first_code += len(chunk.dictionary)
        texts = pa.chunked_array([chunk.dictionary.cast(pa.large_binary()) for chunk in chunks])
        return np.concatenate(codes)[self._source_rows], texts

    def thread_bounds(self) -> Array:
        """Returns where each thread's events begin, and where the last one's end."""
        thread_count = self.thread[-1] + 1 if len(self.thread) else 0
        return np.searchsorted(self.thread, np.arange(thread_count + 1))

    def threads(self) -> list[ThreadInfo]:
        """Describes each thread, in the order of their numbers."""
        bounds = self.thread_bounds()
        starts = bounds[:-1]
        # One event describes each thread: its first that is not a flow's start, if it has one. A
        # flow's start knows less about its thread than the thread's own events do.
        candidates = np.r_[np.flatnonzero(self.kind != EventKind.FLOW_START), len(self.kind)]
        first_candidates = candidates[np.searchsorted(candidates, starts)]
        samples = np.where(first_candidates < bounds[1:], first_candidates, starts)
        is_flow_start = self.kind[samples] == EventKind.FLOW_START
        sample_rows = self._source_rows[samples]

        columns = {}
        for name in ThreadInfo._fields:
            values = self._values_at(name, sample_rows)
            if name in _PEER_COLUMNS and is_flow_start.any():
                peer_values = self._values_at(f"peer_{name}", sample_rows)
                values = pc.if_else(is_flow_start, peer_values, values)
            columns[name] = values.to_pylist()
        columns["stream"] = map(self._drawn_stream, columns["stream"])
        return list(map(ThreadInfo, *columns.values()))

    def _values_at(self, name: str, rows: Array) -> pa.ChunkedArray:
        values = self._rows[name].take(rows)
        return values.cast(pa.string()) if pa.types.is_dictionary(values.type) else values

    def _drawn_stream(self, stream: str) -> str:
        """Returns the stream on whose threads this stream's events are drawn."""
        return self._capture_owners.get(stream, stream)

    def _number_threads(self, source_rows: Array, flow_starts: slice) -> Array:
        """Returns each event's thread, numbered in order of rank, stream, pid and tid."""
        stream_numbers = StringTable()

        def key_column(name: str, column: pa.ChunkedArray) -> Array:
            if name != "stream":
                return _numbers(column)
            codes, streams = _codes_and_texts(column)
            numbers = [stream_numbers(self._drawn_stream(stream)) for stream in streams]
            return np.array(numbers, np.int32).take(codes)

        keys = []
        flow_rows = source_rows[flow_starts]
        begins_run = np.arange(len(source_rows)) == 0
        for name in ("rank", "stream", "pid", "tid"):
            key = key_column(name, self._rows[name]).take(source_rows)
            if len(flow_rows):
                key[flow_starts] = key_column(name, self._rows[f"peer_{name}"].take(flow_rows))
            keys.append(key)
            begins_run[1:] |= key[1:] != key[:-1]

        # Rows come in runs of one thread, so only the runs are sorted, by one more key each time.
        run_starts = np.flatnonzero(begins_run)
        run_threads = np.zeros(len(run_starts), np.int64)
        for key in keys:
            _, key_order = np.unique(key[run_starts], return_inverse=True)
            combined = run_threads * len(run_starts) + key_order
            _, run_threads = np.unique(combined, return_inverse=True)
        return np.repeat(run_threads, np.diff(run_starts, append=len(source_rows)))


def _numbers(column: pa.ChunkedArray) -> Array:
    return np.asarray(pc.fill_null(column, _NULL) if column.null_count else column)


def _codes_and_texts(column: pa.ChunkedArray) -> tuple[Array, list[str]]:
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    combined = column.unify_dictionaries().combine_chunks()
    return _numbers(combined.indices), combined.dictionary.to_pylist()


def _sort_order(threads: Array, ns: Array, durations: Array) -> Array:
    """Sorts by thread and time. Of the events that start together, the longer comes first."""
    order = _by_thread_and_time(threads, ns)
    # Ties are rare, so only they are sorted by duration too.
    ties_with_next = (np.diff(ns[order]) == 0) & (np.diff(threads[order]) == 0)
    if ties_with_next.any():
        is_tied = np.r_[ties_with_next, False] | np.r_[False, ties_with_next]
        tied = order[is_tied]
        order[is_tied] = tied[np.lexsort((-durations[tied], ns[tied], threads[tied]))]
    return order


def _by_thread_and_time(threads: Array, ns: Array) -> Array:
    if not len(ns):
        return np.zeros(0, int)
    earliest_ns = int(ns.min())
    time_bits = (int(ns.max()) - earliest_ns).bit_length()
    if time_bits + int(threads.max()).bit_length() > _KEY_BITS:
        return np.lexsort((ns, threads))
    # Rows come in runs of one thread that are nearly in order, which only a single key exploits.
    return np.argsort(threads << time_bits | (ns - earliest_ns), kind="stable")


def _capture_owners(trace: Trace) -> dict[str, str]:
    """Maps the stream of each capture to the stream of the process that made it.

    A capture is drawn on the threads of its process, where its operators nest in the spans.
    """
    latest_by_process: dict[tuple[object, ...], str] = {}
    owners = {}
    for status in sorted(trace.streams.values(), key=lambda status: status.started_ns):
        process = (status.attempt, status.rank, status.host, status.pid)
        if status.role != "capture":
            latest_by_process[process] = status.stream
        elif process in latest_by_process:
            owners[status.stream] = latest_by_process[process]
    return owners
