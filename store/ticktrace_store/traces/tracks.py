"""A trace's processes and tracks: their ids, names and order."""

from dataclasses import dataclass
from typing import NamedTuple

from ticktrace_store.traces.trace import Trace

_MAX_ID = (1 << 31) - 1


class ThreadInfo(NamedTuple):
    """The columns of the store that describe an event's thread."""

    stream: str
    rank: int
    host: str
    pid: int
    tid: int
    thread: str
    process: str
    process_order: int
    thread_order: int

    @property
    def identity(self) -> tuple[int, str, int, int]:
        """What tells the thread from all others."""
        return self.rank, self.stream, self.pid, self.tid


@dataclass(frozen=True)
class DrawnProcess:
    """A group of tracks. Its pid is unique in the trace, and so may not be the real one."""

    pid: int
    name: str
    order: int


class Track(NamedTuple):
    """One row of the timeline: a thread, or one of its overlap lanes."""

    process: DrawnProcess
    tid: int
    name: str
    order: int


class IdAllocator:
    """Hands out unique pids or tids of 31 bits, and keeps the real ones where it can."""

    def __init__(self, min_id: int = 0) -> None:
        self._min_id = min_id
        self._used: set[int] = set()
        self._next_spare = _MAX_ID

    def allocate(self, preferred: int = -1) -> int:
        """Returns `preferred` if it is valid and free, or else the highest id that is."""
        chosen = preferred
        while chosen in self._used or not self._min_id <= chosen <= _MAX_ID:
            chosen = self._next_spare
            self._next_spare -= 1
        self._used.add(chosen)
        return chosen


class TrackTable:
    """Builds the list of a trace's tracks, a thread at a time."""

    def __init__(self, trace: Trace, is_one_rank: bool) -> None:
        self.tracks: list[Track] = []
        self._trace = trace
        self._is_one_rank = is_one_rank
        self._pids = IdAllocator()
        # By stream and real pid: the process, and the allocator of its tids.
        self._processes: dict[tuple[str, int], tuple[DrawnProcess, IdAllocator]] = {}
        # By a thread's own track: the tracks of its lanes, and the allocator of their tids.
        self._lanes: dict[int, tuple[list[int], IdAllocator]] = {}

    def add_thread(self, info: ThreadInfo) -> int:
        """Adds a thread's own track, which is its lane 0, and returns its position."""
        key = (info.stream, info.pid)
        if key not in self._processes:
            self._processes[key] = self._new_process(info), IdAllocator()
        process, tids = self._processes[key]

        # To Perfetto, tid 0 means the pid, so a thread with tid 0 has to reserve that.
        tid = tids.allocate(info.tid or process.pid)
        if info.tid == 0 and tid == process.pid:
            tid = 0
        name = info.thread or f"thread {info.tid}"
        track = len(self.tracks)
        self.tracks.append(Track(process, tid, name, info.thread_order))
        self._lanes[track] = [track], tids
        return track

    def lane_tracks(self, own_track: int, count: int) -> list[int]:
        """Returns the tracks of a thread's first lanes, and adds those that are new."""
        tracks, tids = self._lanes[own_track]
        own = self.tracks[own_track]
        for lane in range(len(tracks), count):
            tracks.append(len(self.tracks))
            self.tracks.append(
                own._replace(tid=tids.allocate(), name=f"{own.name} (overlap {lane})")
            )
        return tracks[:count]

    def _new_process(self, info: ThreadInfo) -> DrawnProcess:
        order = info.process_order if self._is_one_rank else info.rank
        return DrawnProcess(self._pids.allocate(info.pid), self._process_name(info), order)

    def _process_name(self, info: ThreadInfo) -> str:
        status = self._trace.streams.get(info.stream)
        if status and status.role == "host":
            return f"host {info.host}"
        if info.process or (status and status.imported):
            return f"rank {info.rank}: {info.process or info.pid}"
        title = f"rank {info.rank}"
        if status and status.role == "worker":
            title = self._trace.role_titles.get(info.stream, f"{title} worker")
        return f"{title} ({info.host}, pid {info.pid})"
