"""A trace's rows as arrays, by thread and time. Each flow is two points."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.batch import Strings
from ticktrace_schemas.rows import KIND_NAMES, Array, Kind
from ticktrace_store.traces.trace import Trace

_THREAD = ["stream", "rank", "host", "pid", "tid", "thread"]
_PROCESS = ["process", "process_order", "thread_order"]


class Events:
    """A point has the kind of its half, and its flow's number as its value."""

    def __init__(self, trace: Trace) -> None:
        self._rows, self._owners = trace.rows.unify_dictionaries(), _owners(trace)
        codes, names = self._coded("kind")
        kinds = np.array([*map(KIND_NAMES.index, names)], np.uint8)[codes]
        drawn, flows = np.flatnonzero(kinds <= Kind.PROBE), np.flatnonzero(kinds == Kind.FLOW)
        at, starts = np.r_[drawn, flows, flows], slice(len(drawn), len(drawn) + len(flows))
        kind, ns, duration = (
            kinds[at],
            self._numbers("start_ns")[at],
            self._numbers("duration_ns")[at],
        )
        value = self._numbers("value")[at]
        kind[starts], kind[starts.stop :] = Kind.FLOW_START, Kind.FLOW_END
        ns[starts.stop :] += duration[starts.stop :]
        duration[starts.start :] = -1  # after whatever starts at the same time
        value[starts.start :] = np.tile(np.arange(1, len(flows) + 1), 2)

        threads = self._threads(at, starts)
        order = _in_order(threads, ns, duration)
        self._at, self.thread = at[order], threads[order]
        self.kind, self.ns, self.duration, self.value = (
            a[order] for a in (kind, ns, duration, value)
        )
        self.step, self.flags = (self._numbers(name)[self._at] for name in ("step", "flags"))

    def texts(self, column: str) -> tuple[Array, list[str]]:
        codes, texts = self._coded(column)
        return codes[self._at], texts

    def threads(self) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Where each one's events are, and what its rows say of it."""
        if not len(self.thread):
            return
        firsts = np.flatnonzero(np.diff(self.thread, prepend=-1))
        # A flow's start knows less about its thread than the thread's own events do.
        own = np.r_[np.flatnonzero(self.kind != Kind.FLOW_START), len(self.thread)]
        places, stops = own[np.searchsorted(own, firsts)], np.r_[firsts[1:], len(self.thread)]
        places = np.where(places < stops, places, firsts)
        columns = [*_THREAD, *(f"peer_{name}" for name in _THREAD), *_PROCESS]
        rows = self._rows.select(columns).take(self._at[places]).to_pylist()
        bounds = pairwise([*firsts.tolist(), len(self.thread)])
        for (first, stop), row, kind in zip(bounds, rows, self.kind[places], strict=True):
            row |= {name: row[f"peer_{name}"] for name in _THREAD if kind == Kind.FLOW_START}
            yield (
                slice(first, stop),
                row | {"stream": self._owners.get(row["stream"], row["stream"])},
            )

    def _threads(self, at: Array, starts: slice) -> Array:
        """Each event's thread, numbered by rank, stream, pid and tid."""
        streams = Strings()

        def key(name: str) -> Array:
            if not name.endswith("stream"):
                return self._numbers(name)
            codes, texts = self._coded(name)
            return np.array([*(streams(self._owners.get(t, t)) for t in texts), 0])[codes]

        keys, is_new = [], np.arange(len(at)) == 0
        for name in ("rank", "stream", "pid", "tid"):
            keys.append(column := key(name)[at])
            if starts.stop > starts.start:
                column[starts] = key(f"peer_{name}")[at[starts]]
            is_new[1:] |= column[1:] != column[:-1]
        runs, numbers = np.flatnonzero(is_new), np.zeros(int(is_new.sum()), np.int64)
        for column in keys:  # Rows come in runs of one thread, so only the runs are sorted.
            _, places = np.unique(column[runs], return_inverse=True)
            _, numbers = np.unique(numbers * len(runs) + places, return_inverse=True)
        return np.repeat(numbers, np.diff(runs, append=len(at)))

    def _numbers(self, name: str) -> Array:
        column = self._rows[name]
        return np.asarray(pc.fill_null(column, -1) if column.null_count else column)

    def _coded(self, name: str) -> tuple[Array, list[str]]:
        column = self._rows[name]
        column = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
        column = column.combine_chunks()
        return np.asarray(pc.fill_null(column.indices, -1)), column.dictionary.to_pylist()


def _in_order(threads: Array, ns: Array, durations: Array) -> Array:
    """Of those that start together, the longer comes first."""
    order = np.lexsort((ns, threads.astype(np.min_scalar_type(threads.max(initial=0)))))
    is_tied = (np.diff(ns[order]) == 0) & (np.diff(threads[order]) == 0)
    if is_tied.any():
        tied = order[is_tied := np.r_[is_tied, False] | np.r_[False, is_tied]]
        order[is_tied] = tied[np.lexsort((-durations[tied], ns[tied], threads[tied]))]
    return order


def _owners(trace: Trace) -> dict[str, str]:
    """A capture is drawn on the threads of its process, where operators nest in its spans."""
    latest: dict[tuple[object, ...], str] = {}
    owners = {}
    for status in sorted(trace.streams.values(), key=lambda status: status.started_ns):
        process = status.attempt, status.rank, status.host, status.pid
        if status.role != "capture":
            latest[process] = status.stream
        elif process in latest:
            owners[status.stream] = latest[process]
    return owners
