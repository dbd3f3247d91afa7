"""A trace's processes and tracks: their ids, names and order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ticktrace_store.traces.trace import Trace

_LARGEST_ID = (1 << 31) - 1


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    order: int


class Track(NamedTuple):
    process: Process
    tid: int
    name: str
    order: int


class Ids:
    """Keeps an id where it is valid and free, and else gives another."""

    def __init__(self, least: int = 0) -> None:
        self._used: set[int] = set()
        self._least, self._spare = least, _LARGEST_ID

    def take(self, wanted: int = -1) -> int:
        while wanted in self._used or not self._least <= wanted <= _LARGEST_ID:
            wanted, self._spare = self._spare, self._spare - 1
        self._used.add(wanted)
        return wanted


class Tracks:
    def __init__(self, trace: Trace, is_one_rank: bool) -> None:
        self.all: list[Track] = []
        self._streams, self._is_one_rank, self._pids = trace.streams, is_one_rank, Ids()
        self._processes: dict[tuple[str, int], tuple[Process, Ids]] = {}

    def add(self, about: dict[str, Any], lanes: int) -> int:
        """Takes a row of a thread, and gives the number of the first of its tracks."""
        if (key := (about["stream"], about["pid"])) not in self._processes:
            order = about["process_order"] if self._is_one_rank else about["rank"]
            process = Process(self._pids.take(about["pid"]), self._process_name(about), order)
            self._processes[key] = process, Ids()
        (process, tids), first = self._processes[key], len(self.all)
        name, order = about["thread"] or f"thread {about['tid']}", about["thread_order"]
        tid = tids.take(about["tid"] or process.pid)  # To Perfetto, tid 0 is the pid.
        self.all.append(
            Track(process, tid if about["tid"] or tid != process.pid else 0, name, order)
        )
        for lane in range(1, lanes):
            self.all.append(Track(process, tids.take(), f"{name} (overlap {lane})", order))
        return first

    def _process_name(self, about: dict[str, Any]) -> str:
        name, status = f"rank {about['rank']}", self._streams.get(about["stream"])
        if status and status.role == "host":
            return f"host {about['host']}"
        if about["process"] or (status and status.imported):
            return f"{name}: {about['process'] or about['pid']}"
        role = " worker" if status and status.role == "worker" else ""
        return f"{name}{role} ({about['host']}, pid {about['pid']})"
