"""One run of the framework's profiler, which ends in a capture file for the shipper."""

from __future__ import annotations

import gzip
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ticktrace._shared import layout, ring_folder, tick_source
from ticktrace._shared.capture_file import FORMAT_VERSION
from ticktrace._shared.interrupts import raise_if_from_handler

if TYPE_CHECKING:
    from ticktrace._profilers import FrameworkProfiler
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace._stream import ProcessStream

_MAX_WINDOWS = 100_000

running: ProfilerRecording | None = None  # A process has room for one profiler.


class KeptWindow(NamedTuple):
    """A stretch of time whose events are kept, and the step that they belong to."""

    step: int
    start_ns: int
    end_ns: int


class ProfilerRecording:
    """A running profiler, and the windows of time in which its events are wanted.

    Making one raises if the profiler cannot start. Times are Unix ns, on the stream's clock.
    """

    def __init__(self, stream: ProcessStream, settings: CaptureSettings) -> None:
        global running
        if running and running.stream is stream:
            raise RuntimeError("another capture is running")
        self.stream: ProcessStream = stream
        self.settings = settings
        self.windows: list[KeptWindow] = []
        self.first_event = stream.ring.header[layout.HEAD]
        self.trace_path: str | None = None  # the framework's file, once it has stopped
        self.shift_ns = 0  # from the wall clock, which the framework uses, to the stream's
        self._open_window: tuple[int, int] | None = None  # its step and its start
        self._folder = tempfile.mkdtemp(prefix="ticktrace-")
        try:
            self._profiler = _start_profiler(settings, self._folder)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        stream.ring.header[layout.DETAIL] = _host_sample_bits(settings)
        running = self

    @property
    def has_open_window(self) -> bool:
        """Whether what happens now is kept."""
        return self._open_window is not None

    def switch_window(self, step: int | None) -> None:
        """End the open window, and open one for `step`. With None, events are left out."""
        _, first_monotonic_ns, first_wall_ns = self.stream.ring.first_anchor
        now_ns = time.monotonic_ns() + first_wall_ns - first_monotonic_ns
        if self._open_window and len(self.windows) < _MAX_WINDOWS:
            self.windows.append(KeptWindow(*self._open_window, now_ns))
        self._open_window = None if step is None else (step, now_ns)

    def relabel_window(self, step: int | None) -> None:
        """Give the open window to another step, or discard it if `step` is None."""
        if step is None:
            self._open_window = None
        elif self._open_window:
            _, start_ns = self._open_window
            self._open_window = (step, start_ns)

    def stop(self, is_followed: bool) -> None:
        """Stop the profiler. `is_followed` says that another is about to start."""
        global running
        self.switch_window(None)
        self.stream.ring.header[layout.DETAIL] = 0
        running = None
        _, monotonic_ns, wall_ns = tick_source.read_anchor(layout.CLOCK_MONOTONIC)
        _, first_monotonic_ns, first_wall_ns = self.stream.ring.first_anchor
        self.shift_ns = (first_wall_ns - first_monotonic_ns) - (wall_ns - monotonic_ns)
        profiler = self._profiler
        self._profiler = None
        if profiler:
            self.trace_path = profiler.stop(export=bool(self.windows), is_followed=is_followed)

    def write_capture_file(self) -> str | None:
        """Put the trace in the ring folder, in the format that `_shared.capture_file` describes.

        Returns the id of the stream that the shipper will make of it, or None without a trace.
        """
        if not self.trace_path:
            return None
        header = {
            "version": FORMAT_VERSION,
            "identity": self.stream.description,
            "windows": self.windows,
            "shift_ns": self.shift_ns,
        }
        folder = self.stream.ring.folder
        stream_id = os.urandom(8).hex()
        with open(self.trace_path, "rb") as trace, open(f"{self._folder}/packed", "w+b") as packed:
            packed.write(json.dumps(header).encode() + b"\n")
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=packed) as zipped:
                shutil.copyfileobj(trace, zipped)
            size = packed.tell()
            # The job's loaders need the same shared memory, so a quarter of it is the limit.
            if size > shutil.disk_usage(folder).free // 4:
                raise OSError(f"{folder} has no room for its {size:,} bytes; capture fewer steps")
            packed.seek(0)
            try:
                with open(
                    ring_folder.open_private(folder, f"{stream_id}.new", os.O_EXCL), "wb"
                ) as file:
                    shutil.copyfileobj(packed, file)
                os.rename(f"{folder}/{stream_id}.new", f"{folder}/{stream_id}.capture")
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{stream_id}.new")
        return stream_id

    def close(self, is_followed: bool = False) -> None:
        """Stop the profiler if it runs, and delete its files. This may be called again."""
        if running is self:
            self._open_window = None
            self.windows = []
            try:
                self.stop(is_followed)
            except Exception as error:
                raise_if_from_handler(error)
        shutil.rmtree(self._folder, ignore_errors=True)


def _host_sample_bits(settings: CaptureSettings) -> int:
    """Return the ring's DETAIL word, which asks the shipper to take host samples more often."""
    wanted = set(settings.host_sys)
    if settings.sys_io:
        wanted |= {"disk", "network"}
    return sum(1 << bit for bit, name in enumerate(layout.HOST_SAMPLES) if name in wanted)


def _start_profiler(settings: CaptureSettings, folder: str) -> FrameworkProfiler | None:
    """Start the profiler of the framework that the job has imported, if any."""
    if settings.profiler_level == "LevelNone":
        return None
    if "mindspore" in sys.modules:  # Its users often have PyTorch too, to load weights or data.
        from ticktrace._profilers.mindspore import MindSporeProfiler

        return MindSporeProfiler(settings, folder)
    if "torch" in sys.modules:
        from ticktrace._profilers.pytorch import PyTorchProfiler

        return PyTorchProfiler(settings, folder)
    return None
