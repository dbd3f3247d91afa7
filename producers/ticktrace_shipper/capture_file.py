"""Turns a capture file into a stream. `ticktrace/_capture/recording.py` describes the format."""

import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from ticktrace._shared.capture_file import FORMAT_VERSION
from ticktrace_importers.chrome_events import ChromeEvents
from ticktrace_importers.entries import Entry
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import ZERO_TICK
from ticktrace_importers.values import from_json, to_ns
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, Kind, Role, State

_LAUNCHES = ("cuda_runtime", "cuda_driver")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_STACK_TID = 1 << 30
_LONGEST_LINE = 16 << 20


class CaptureFile:
    """Raises ValueError for a file of no known version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            about = json.loads(file.readline(_LONGEST_LINE))
            self._trace_at = file.tell()
        if about["version"] != FORMAT_VERSION:
            raise ValueError(f"capture format {about['version']} needs a newer ticktrace")
        self._identity, self._shift_ns = about["identity"], int(about["shift_ns"])
        self._steps, self._starts, self._ends = np.array(about["windows"], np.int64).T
        self._launched: dict[object, int] = {}  # by correlation id: a tick
        self._kernels: dict[int, object] = {}  # by tick: a correlation id
        self._origin_ns = self._count = self._flow_ends = 0

    def batches(self) -> Generator[Batch | None, None, None]:
        """The same every time, so a second shipper adds nothing. None is a time for other work."""
        with self.path.open("rb") as file, closing(Recording(0)) as recording:
            file.seek(self._trace_at)
            reader = JsonReader(file, self.path.name)
            with closing(ChromeEvents(recording)) as events:
                for entries in reader.chunks():
                    for entry in entries:
                        self._note(entry, recording)
                    events.add(entries)
                    yield None
                events.finish()
            base_ns = to_ns("baseTimeNanoseconds", reader.fields.get("baseTimeNanoseconds", 0), 0)
            self._origin_ns = base_ns + self._shift_ns
            for chunk, table in recording.rows.chunks():
                yield self._batch(self._in_windows(chunk), recording, Strings(table))
        yield self.report(State.FINISHED)

    def report(self, state: State) -> Batch:
        strings, nothing = Strings(), Columns.of(np.zeros(0, rows.RAW_EVENT))
        stream = self._stream(state, strings)
        threads, anchors = np.zeros(0, rows.THREAD), np.zeros(0, rows.ANCHOR)
        return Batch(strings.table(), stream, threads, nothing, anchors)

    def _note(self, entry: Entry, recording: Recording) -> None:
        category = entry.cat
        if category == "python_function" and type(entry.tid) is int:
            # A frame that begins a phase ends before it, so the two cannot share a track.
            name = {"name": f"Python stack {entry.tid}"}
            entry.tid += _STACK_TID
            recording.threads.describe("thread_name", entry.pid, entry.tid, name)
        elif category in _LAUNCHES or category in _ON_DEVICE:
            tick = ZERO_TICK + to_ns("ts", from_json(entry.ts))
            key = entry.arguments().get("correlation")
            if category in _LAUNCHES:
                self._launched[key] = tick
            else:
                self._kernels[tick] = key

    def _in_windows(self, chunk: Array) -> Array:
        """A kernel belongs to the step that launched it, however much later it runs."""
        ticks = chunk["start"].tolist()
        ticks = [self._launched.get(self._kernels.get(tick, ()), tick) for tick in ticks]
        ns = (np.array(ticks, np.uint64) - ZERO_TICK).view(np.int64) + self._origin_ns
        at = np.searchsorted(self._starts, ns, side="right") - 1
        chunk["step"] = self._steps[at]
        chunk = chunk.compress((at >= 0) & (ns < self._ends[at]))
        ends = np.flatnonzero(chunk["kind"] == Kind.FLOW_END)
        chunk["index"] = self._count + np.arange(len(chunk))
        chunk["payload"][ends] = self._flow_ends + np.arange(len(ends))
        self._count, self._flow_ends = self._count + len(chunk), self._flow_ends + len(ends)
        return chunk

    def _batch(self, chunk: Array, recording: Recording, strings: Strings) -> Batch:
        threads = recording.threads_of(chunk, strings)
        for column in ("process_name", "process_order", "order"):  # These are the trainer's own.
            threads[column][threads["pid"] == self._identity["pid"]] = 0
        anchor = rows.one(rows.ANCHOR, recording.anchor)
        stream = self._stream(State.RUNNING, strings)
        return Batch(strings.table(), stream, threads, Columns.of(chunk), anchor)

    def _stream(self, state: State, strings: Strings) -> Array:
        values = {
            **rows.identity_columns(self._identity, strings),
            **{"id": int(self.path.stem, 16), "role": Role.CAPTURE, "state": state},
            **{"events": self._count, "step": rows.NO_STEP, "origin_ns": self._origin_ns},
            **{"started_ns": self._starts[0], "seen_ns": self._ends[-1]},
        }
        return rows.one(rows.STREAM, values)
