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
from typing import TYPE_CHECKING, Any

from ticktrace._shared import layout, ring_folder, tick_source
from ticktrace._shared.capture_file import FORMAT_VERSION
from ticktrace._shared.interrupts import raise_if_from_handler

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace._stream import Stream

_MOST_WINDOWS = 100_000

running: Recording | None = None


class Recording:
    """Raises if the profiler cannot start. Times are Unix ns, on the stream's clock."""

    def __init__(self, stream: Stream, settings: CaptureSettings) -> None:
        global running
        if running and running.stream is stream:
            raise RuntimeError("another capture is running")
        self.stream: Stream = stream
        self.settings = settings
        self.windows: list[list[int]] = []
        self.first_event = stream.ring.header[layout.HEAD]
        self.trace: str | None = None  # the framework's file, once it has stopped
        self.shift_ns = 0
        self._window: list[int] | None = None
        self._folder = tempfile.mkdtemp(prefix="ticktrace-")
        try:
            self._profiler = _start_profiler(settings, self._folder)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        wanted = {*settings.host_sys, *(("disk", "network") if settings.sys_io else ())}
        bits = (1 << bit for bit, name in enumerate(layout.HOST_SAMPLES) if name in wanted)
        stream.ring.header[layout.DETAIL], running = sum(bits), self

    @property
    def is_keeping(self) -> bool:
        return self._window is not None

    def now(self) -> int:
        _, monotonic, wall = self.stream.ring.first_anchor
        return time.monotonic_ns() + wall - monotonic

    def keep(self, step: int | None) -> None:
        """From now on events belong to this step, or are left out if it is None."""
        now = self.now()
        if self._window and len(self.windows) < _MOST_WINDOWS:
            self.windows.append([*self._window, now])
        self._window = None if step is None else [step, now]

    def relabel(self, step: int | None) -> None:
        """Corrects the last call of `keep`."""
        self._window = None if step is None or not self._window else [step, self._window[1]]

    def stop(self, is_followed: bool) -> None:
        """`is_followed` says that another profiler is about to start."""
        global running
        self.keep(None)
        self.stream.ring.header[layout.DETAIL], running = 0, None
        _, monotonic, wall = tick_source.read_anchor(layout.CLOCK_MONOTONIC)
        _, first_monotonic, first_wall = self.stream.ring.first_anchor
        self.shift_ns = (first_wall - first_monotonic) - (wall - monotonic)
        profiler, self._profiler = self._profiler, None
        if profiler:
            self.trace = profiler.stop(bool(self.windows), is_followed)

    def hand_over(self) -> str | None:
        """The id of the stream that the shipper will make of it, if there is anything to ship."""
        if not self.trace:
            return None
        folder, name = self.stream.ring.folder, os.urandom(8).hex()
        about = {"version": FORMAT_VERSION, "identity": self.stream.description}
        about |= {"windows": self.windows, "shift_ns": self.shift_ns}
        with open(self.trace, "rb") as trace, open(f"{self._folder}/packed", "w+b") as packed:
            packed.write(json.dumps(about).encode() + b"\n")
            with gzip.GzipFile("", "wb", 1, packed) as zipped:
                shutil.copyfileobj(trace, zipped)
            # The job's loaders need the same shared memory.
            if (size := packed.tell()) > shutil.disk_usage(folder).free // 4:
                raise OSError(f"{folder} has no room for its {size:,} bytes; capture fewer steps")
            packed.seek(0)
            try:
                with open(ring_folder.create(folder, f"{name}.new", os.O_EXCL), "wb") as file:
                    shutil.copyfileobj(packed, file)
                os.rename(f"{folder}/{name}.new", f"{folder}/{name}.capture")
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}.new")
        return name

    def close(self, is_followed: bool = False) -> None:
        """May be called at any time, and again."""
        if running is self:
            self._window, self.windows = None, []
            try:
                self.stop(is_followed)
            except Exception as error:
                raise_if_from_handler(error)
        shutil.rmtree(self._folder, ignore_errors=True)


def _start_profiler(settings: CaptureSettings, folder: str) -> Any:
    if settings.profiler_level == "LevelNone":
        return None
    if "mindspore" in sys.modules:  # Its users often have PyTorch too, to load weights or data.
        from ticktrace._profilers import mindspore as profiler
    elif "torch" in sys.modules:
        from ticktrace._profilers import pytorch as profiler  # type: ignore[no-redef]
    else:
        return None
    return profiler.Profiler(settings, folder)
