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

QUIET_SECONDS, AGAIN_SECONDS = 7.0, 30.0  # A hang is 10 s at the least.
_CPU_SECONDS, _SPY_SECONDS, _MOST_FRAMES, _LONGEST_FRAME = 0.25, 10, 32, 300
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_one_at_a_time = threading.Lock()


class StackSample(NamedTuple):
    tick: int
    args: bytes  # JSON


class Watch:
    """Of one ring. It looks on a thread, so that the other rings never wait for it."""

    def __init__(self, ring: RingFile) -> None:
        self._ring = ring
        self._head, self._due_at = -1, 0.0
        self._found: tuple[int, StackSample] | None = None
        self._thread: threading.Thread | None = None

    @property
    def sample(self) -> StackSample | None:
        """None once the process has recorded anything since."""
        found = self._found
        return found[1] if found and found[0] == self._ring.header[layout.HEAD] else None

    def turn(self, tick: int) -> None:
        head, now = self._ring.header[layout.HEAD], time.monotonic()
        if head != self._head:
            self._head, self._due_at = head, now + QUIET_SECONDS
        elif now >= self._due_at and self._ring.is_trainer:
            self._due_at = now + AGAIN_SECONDS
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._look, args=(head, tick), daemon=True)
                self._thread.start()

    def _look(self, head: int, tick: int) -> None:
        with suppress(OSError, psutil.Error):
            if not (pid := _holder(self._ring.path.with_suffix(".lock"))):
                return
            process = psutil.Process(pid)
            about: dict[str, object] = {
                "stopped": process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
                "cpu_percent": round(process.cpu_percent(_CPU_SECONDS)),
            }
            self._found = head, StackSample(tick, json.dumps(about).encode())
            with _one_at_a_time:
                if self.sample and (stack := _python_stack(pid)):
                    text = json.dumps(about | {"stack": stack}, ensure_ascii=False)
                    self._found = head, StackSample(tick, text.encode(errors="replace"))


def _holder(lock: Path) -> int:
    """Its pid as this process sees it, or 0 if it is in a container that this cannot see into."""
    with lock.open("r+b") as file:
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))
    return 0 if kind == fcntl.F_UNLCK else max(int(pid), 0)


def _python_stack(pid: int) -> list[str]:
    """Of the main thread, innermost first. py-spy reads the process without pausing it."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=path)):
        return []
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    with suppress(subprocess.SubprocessError, ValueError, LookupError, TypeError):
        done = subprocess.run(command, capture_output=True, timeout=_SPY_SECONDS, check=True)
        threads = json.loads(done.stdout)
        main = next((t for t in threads if t["thread_name"] == "MainThread"), threads[-1])
        frames = (f"{f['name']} ({f['filename']}:{f['line']})" for f in main["frames"])
        return [frame[:_LONGEST_FRAME] for frame in frames if "/ticktrace/" not in frame][
            :_MOST_FRAMES
        ]
    return []
