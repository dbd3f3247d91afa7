"""What `_native` samples of a process, as far as the thread that trains can in a few calls.

A thread of its own would take the GIL from that one for each file that it reads.
"""

from __future__ import annotations

import os
import resource
from time import monotonic_ns, process_time_ns

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import encode_args

_SAMPLE_NS = 500_000_000
_BLOCK_BYTES = 512
# The bits of `sources`.
_PROCESS = 1
_SCHEDULER = 2
_DISK = 16


class ResourceMeter:
    """Samples the process as a step ends, at most twice a second."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Begin again, in a new process."""
        self._totals: dict[str, int] = {}
        self._due_ns = 0

    def sample_if_due(self) -> list[tuple[str, int, bytes]]:
        """Return the name, the value and the arguments of each counter to record."""
        now_ns = monotonic_ns()
        if now_ns < self._due_ns:
            return []
        self._due_ns = now_ns + _SAMPLE_NS
        memory = _fields("/proc/self/statm")
        if not memory:
            return []
        scheduler = _fields("/proc/thread-self/schedstat")
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before = self._totals
        self._totals = {
            "sampled_ns": now_ns,
            "cpu_ns": process_time_ns(),
            "cpu_wait_ns": int(scheduler[1]) if scheduler else 0,
            "major_faults": usage.ru_majflt,
            "disk_read_bytes": usage.ru_inblock * _BLOCK_BYTES,
        }
        if not before:
            return []
        sources = _PROCESS | _DISK | (_SCHEDULER if scheduler else 0)
        steady_levels = encode_args({"cpus": len(os.sched_getaffinity(0)), "sources": sources})
        counters = [
            (name, total - before[name], steady_levels if name == "sampled_ns" else b"")
            for name, total in self._totals.items()
        ]
        return [*counters, ("resident_bytes", int(memory[1]) * resource.getpagesize(), b"")]


def _fields(path: str) -> list[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().split()
    except OSError as error:
        raise_if_from_handler(error)
        return []
