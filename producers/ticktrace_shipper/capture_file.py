"""Turns a capture file into a stream. `ticktrace/_shared/capture_file.py` has the format."""

import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from ticktrace._shared.capture_file import FORMAT_VERSION
from ticktrace_importers.chrome_events import ChromeEvents
from ticktrace_importers.entries import ChromeEntry
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import ZERO_TICK
from ticktrace_importers.values import from_json, to_ns
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, EventKind, StreamRole, StreamState

_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_PYTHON_STACK_TID_OFFSET = 1 << 30
_MAX_HEADER_BYTES = 16 << 20
_NOT_A_KERNEL = object()  # None will not do: it is the id of a launch that has none.


class CaptureFile:
    """A profiler's trace that a trainer has left, cut to the steps that were captured.

    Raises ValueError for a file of no known version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
            self._trace_offset = file.tell()
        if header["version"] != FORMAT_VERSION:
            raise ValueError(f"capture format {header['version']} needs a newer ticktrace")
        self._identity = header["identity"]
        self._shift_ns = int(header["shift_ns"])
        # A window is one captured step, with its start and its end.
        windows = np.array(header["windows"], np.int64)
        self._window_steps, self._window_starts_ns, self._window_ends_ns = windows.T
        self._launch_tick_by_correlation: dict[object, int] = {}
        self._correlation_by_kernel_tick: dict[int, object] = {}
        self._origin_ns = 0
        self._event_count = 0
        self._flow_end_count = 0

    def batches(self) -> Generator[Batch | None, None, None]:
        """Yields the capture as raw batches, and None now and then, to let other work be done.

        The batches are the same every time, so a second shipper adds nothing.
        """
        with self.path.open("rb") as file, closing(ParsedFile(0)) as recording:
            file.seek(self._trace_offset)
            reader = JsonReader(file, self.path.name)
            with closing(ChromeEvents(recording)) as events:
                for entries in reader.chunks():
                    for entry in entries:
                        self._prepare(entry, recording)
                    events.add(entries)
                    yield None
                events.finish()
            base_time = reader.fields.get("baseTimeNanoseconds", 0)
            self._origin_ns = to_ns("baseTimeNanoseconds", base_time, digits=0) + self._shift_ns
            for chunk, string_table in recording.spool.chunks():
                kept = self._within_windows(chunk)
                self._number(kept)
                yield self._batch(kept, recording, StringTable(string_table))
        yield self.report(StreamState.FINISHED)

    def report(self, state: StreamState) -> Batch:
        """Returns a batch without events, which reports the capture's stream as in this state."""
        strings = StringTable()
        stream = self._stream_row(state, strings)
        return Batch(
            strings.table(),
            streams=stream,
            threads=np.zeros(0, rows.THREAD),
            events=Columns.of(np.zeros(0, rows.RAW_EVENT)),
        )

    def _prepare(self, entry: ChromeEntry, recording: ParsedFile) -> None:
        """Moves a Python frame to a track of its own, and notes the ids of launches and kernels."""
        category = entry.cat
        if category == "python_function" and type(entry.tid) is int:
            # A frame that begins a phase ends before it, so the two cannot share a track.
            name = {"name": f"Python stack {entry.tid}"}
            entry.tid += _PYTHON_STACK_TID_OFFSET
            recording.threads.apply_metadata("thread_name", entry.pid, entry.tid, name)
        elif category in _LAUNCH_CATEGORIES or category in _DEVICE_CATEGORIES:
            tick = ZERO_TICK + to_ns("ts", from_json(entry.ts))
            correlation = entry.arguments().get("correlation")
            if category in _LAUNCH_CATEGORIES:
                self._launch_tick_by_correlation[correlation] = tick
            else:
                self._correlation_by_kernel_tick[tick] = correlation

    def _within_windows(self, chunk: Array) -> Array:
        """Returns the events that belong to a captured step, each with that step.

        A kernel belongs to the step that launched it, however much later it runs.
        """
        launch_ticks = self._launch_tick_by_correlation
        correlations = self._correlation_by_kernel_tick
        ticks = [
            launch_ticks.get(correlations.get(tick, _NOT_A_KERNEL), tick)
            for tick in chunk["start"].tolist()
        ]
        times_ns = (np.array(ticks, np.uint64) - ZERO_TICK).view(np.int64) + self._origin_ns
        windows = np.searchsorted(self._window_starts_ns, times_ns, side="right") - 1
        chunk["step"] = self._window_steps[windows]
        return chunk.compress((windows >= 0) & (times_ns < self._window_ends_ns[windows]))

    def _number(self, chunk: Array) -> None:
        """Numbers events and flow ends again, in place, so that those left out leave no gaps."""
        flow_ends = np.flatnonzero(chunk["kind"] == EventKind.FLOW_END)
        chunk["index"] = self._event_count + np.arange(len(chunk))
        chunk["payload"][flow_ends] = self._flow_end_count + np.arange(len(flow_ends))
        self._event_count += len(chunk)
        self._flow_end_count += len(flow_ends)

    def _batch(self, chunk: Array, recording: ParsedFile, strings: StringTable) -> Batch:
        threads = recording.extract_threads(chunk, strings)
        # The trainer's own stream names and orders its process.
        is_trainers = threads["pid"] == self._identity["pid"]
        for column in ("process_name", "process_order", "order"):
            threads[column][is_trainers] = 0
        anchor = rows.single_row(rows.ANCHOR, recording.anchor)
        stream = self._stream_row(StreamState.RUNNING, strings)
        return Batch(strings.table(), stream, threads, Columns.of(chunk), anchor)

    def _stream_row(self, state: StreamState, strings: StringTable) -> Array:
        values = {
            **rows.identity_columns(self._identity, strings),
            "id": int(self.path.stem, 16),
            "role": StreamRole.CAPTURE,
            "state": state,
            "events": self._event_count,
            "step": rows.NO_STEP,
            "origin_ns": self._origin_ns,
            "started_ns": self._window_starts_ns[0],
            "seen_ns": self._window_ends_ns[-1],
        }
        return rows.single_row(rows.STREAM, values)
