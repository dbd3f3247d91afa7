"""Looks from outside at a trainer that has gone quiet: is it stopped, busy, and where in Python."""

import fcntl
import json
import os
import shutil
import struct
import subprocess
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ticktrace._shared import layout
from ticktrace_shipper.ring_file import RingFile

QUIET_SECONDS = 7.0  # before the first sample; a hang is reported after 10 s at the earliest
RESAMPLE_SECONDS = 30.0
_CPU_MEASURE_SECONDS = 0.25
_PY_SPY_TIMEOUT_SECONDS = 10
_MAX_FRAMES = 32
_MAX_FRAME_CHARACTERS = 300
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_py_spy_lock = threading.Lock()  # One runs at a time, however many trainers hang.


class StackSample(NamedTuple):
    """What a quiet process was doing at one moment."""

    head: int  # the ring's head then, which tells whether the process has recorded anything since
    tick: int
    args: bytes  # JSON


class StackSampler:
    """Samples one ring's trainer while it is quiet, on a thread, so that no other ring waits."""

    def __init__(self, ring: RingFile) -> None:
        self._ring = ring
        self._last_head = -1
        self._due_at = 0.0
        self._latest_sample: StackSample | None = None
        self._thread: threading.Thread | None = None

    @property
    def sample(self) -> StackSample | None:
        """The latest sample, or None if the process has recorded anything since."""
        sample = self._latest_sample
        if sample and sample.head == self._ring.header[layout.HEAD]:
            return sample
        return None

    def sample_if_quiet(self, tick: int) -> None:
        """Begins a sample, dated `tick`, if the trainer has recorded nothing for long enough."""
        head = self._ring.header[layout.HEAD]
        now = time.monotonic()
        if head != self._last_head:
            self._last_head = head
            self._due_at = now + QUIET_SECONDS
        elif now >= self._due_at and self._ring.is_trainer:
            self._due_at = now + RESAMPLE_SECONDS
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._take, args=(head, tick), daemon=True)
                self._thread.start()

    def _take(self, head: int, tick: int) -> None:
        """Takes a sample: first the process's state, and then its stack, which may take longer."""
        with suppress(OSError, psutil.Error):
            pid = _lock_holder_pid(self._ring.path.with_suffix(".lock"))
            if not pid:
                return
            process = psutil.Process(pid)
            args: dict[str, object] = {
                "stopped": process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
                "cpu_percent": round(process.cpu_percent(_CPU_MEASURE_SECONDS)),
            }
            self._latest_sample = StackSample(head, tick, json.dumps(args).encode())
            with _py_spy_lock:
                is_still_quiet = self.sample is not None
                stack = _python_stack(pid) if is_still_quiet else []
            if stack:
                text = json.dumps(args | {"stack": stack}, ensure_ascii=False)
                self._latest_sample = StackSample(head, tick, text.encode(errors="replace"))


def _lock_holder_pid(lock: Path) -> int:
    """Returns the pid of a lock's holder, as this process sees it.

    It is 0 if there is none, or if the holder is in a container that this cannot see into.
    """
    with lock.open("r+b") as file:
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        lock_type, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
    return 0 if lock_type == fcntl.F_UNLCK else max(int(pid), 0)


def _python_stack(pid: int) -> list[str]:
    """Returns the frames of a process's main thread, innermost first, or none if py-spy fails.

    py-spy reads the process without pausing it.
    """
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("py-spy", path=search_path)
    if not program:
        return []
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    with suppress(subprocess.SubprocessError, ValueError, LookupError, TypeError):
        result = subprocess.run(
            command, capture_output=True, timeout=_PY_SPY_TIMEOUT_SECONDS, check=True
        )
        threads = json.loads(result.stdout)
        named_main = (thread for thread in threads if thread["thread_name"] == "MainThread")
        main_thread = next(named_main, threads[-1])
        lines = [
            f"{frame['name']} ({frame['filename']}:{frame['line']})"
            for frame in main_thread["frames"]
        ]
        users_lines = [line for line in lines if "/ticktrace/" not in line]
        return [line[:_MAX_FRAME_CHARACTERS] for line in users_lines[:_MAX_FRAMES]]
    return []
