"""Adds to a heartbeat what events cannot say: where a quiet process stands, how one has ended."""

import fcntl
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ticktrace._shared import layout
from ticktrace_schemas.rows import StreamState
from ticktrace_schemas.status import CAUGHT_SIGNAL, PROCESS_END, STACK_SAMPLE
from ticktrace_shipper import ending, notes, oom_kills
from ticktrace_shipper.notes import Notes
from ticktrace_shipper.oom_kills import OomKills
from ticktrace_shipper.ring_file import RingFile, RingSnapshot

QUIET_SECONDS = 5.0  # before the first sample; a hang is reported after 10 s at the earliest
_STOPPED_SECONDS = 5.0  # without a pulse
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Observation(NamedTuple):
    """Something that goes into a heartbeat as an open span, and never becomes an event."""

    name: str
    tick: int
    args: dict[str, Any]


class ProcessObserver:
    """Follows the process of one ring. It needs nothing but the ring's folder."""

    def __init__(self, ring: RingFile, kills: OomKills) -> None:
        self._ring = ring
        self._header = ring.unsigned_header
        self._lock_path = ring.path.with_suffix(".lock")
        self._kills = kills
        self._notes = Notes()
        self._step = layout.NO_STEP
        self._progress_at = time.monotonic()
        self._pulse = 0
        self._pulse_at = time.monotonic()
        self._last_view: dict[str, Any] = {}  # from outside, while it has been quiet

        # These are known only where the process is in this one's process namespace.
        self.cgroup_file: Path | None = None
        self._process: psutil.Process | None = None
        with suppress(OSError, psutil.Error):
            pid = _lock_holder_pid(self._lock_path)
            if pid:
                self._process = psutil.Process(pid)
                self.cgroup_file = oom_kills.cgroup_file(pid)

    @property
    def final_state(self) -> StreamState:
        """The state of the process, once `observe` has found it ended."""
        return ending.state(self._header, self._notes)

    def observe(self, snapshot: RingSnapshot, is_alive: bool, alive_tick: int) -> list[Observation]:
        """Returns what there is to say of the process, given its newest events."""
        if is_alive and not self._is_quiet(snapshot):
            return self._caught_signal()
        self._read_notes()
        found = self._caught_signal()
        tick, args = ending.describe(
            self._header, self._notes, is_alive, lambda: self._kills.recent(self.cgroup_file)
        )
        if args:
            found.append(Observation(PROCESS_END, tick or alive_tick, args))
        if is_alive:
            # A worker that has nothing open is only waiting for work.
            is_at_work = self._ring.is_trainer or len(snapshot.open_spans) or self._was_starting()
            return found + self._sample(alive_tick, self._outside_view()) if is_at_work else found
        if found or self.final_state != StreamState.FINISHED:
            found += self._sample(alive_tick, self._last_view)
        return found

    def _read_notes(self) -> None:
        newer = notes.read(self._lock_path)
        if not newer:
            return
        # The exit of a signal's handler replaces the dump of the stall that the signal has ended.
        has_same_sample = newer.sample == self._notes.sample
        if self._header[layout.CAUGHT_TICK] and has_same_sample and not newer.dumped_stack:
            newer.dumped_stack = self._notes.dumped_stack
        self._notes = newer

    def _was_starting(self) -> bool:
        return self._ring.header[layout.PROVISIONAL] > 0

    def _is_quiet(self, snapshot: RingSnapshot) -> bool:
        """Whether its main thread has long recorded nothing. One that logs goes on in a hang."""
        now = time.monotonic()
        pulse = self._ring.header[layout.PULSE]
        if pulse != self._pulse:
            self._pulse = pulse
            self._pulse_at = now
        step = self._ring.header[layout.STEP]
        has_events = snapshot.has_event_of(self._ring.identity["pid"])
        if has_events or step != self._step:
            self._step = step
            self._progress_at = now
            if not self._header[layout.CAUGHT_TICK]:  # Else this is only its handler at work.
                self._last_view = {}
        return now - self._progress_at >= QUIET_SECONDS

    def _caught_signal(self) -> list[Observation]:
        noted = self._header[layout.CAUGHT_SIGNAL]
        tick = self._header[layout.CAUGHT_TICK]
        return [Observation(CAUGHT_SIGNAL, tick, ending.describe_signal(noted))] if tick else []

    def _outside_view(self) -> dict[str, Any]:
        """Whether the process is stopped, and its CPU use where that can be seen."""
        has_lost_pulse = self._pulse > 0 and time.monotonic() - self._pulse_at > _STOPPED_SECONDS
        is_exiting = self._ring.header[layout.STATE] != layout.RUNNING
        view: dict[str, Any] = {"stopped": has_lost_pulse and not is_exiting}
        with suppress(psutil.Error):
            if self._process:
                stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                view["stopped"] |= self._process.status() in stopped
                cpu_percent = round(self._process.cpu_percent())  # since the last call
                if self._last_view:
                    view["cpu_percent"] = cpu_percent
        self._last_view = view
        return view

    def _sample(self, alive_tick: int, view: dict[str, Any]) -> list[Observation]:
        """The last sample, with its own time, which says whether it is of this stall."""
        sample = self._notes.sample
        if self._notes.dumped_stack:
            args: dict[str, Any] = {"stack": self._notes.dumped_stack}
            return [Observation(STACK_SAMPLE, alive_tick, view | args)]
        if sample and not view.get("stopped"):
            args = {"stack": sample.stack, "completed": sample.completed}
            return [Observation(STACK_SAMPLE, sample.tick, view | args)]
        return [Observation(STACK_SAMPLE, alive_tick, view)] if view else []


def _lock_holder_pid(lock: Path) -> int:
    """Returns the pid of a lock's holder, as this process sees it.

    It is 0 if there is none, or if the holder is in a container that this cannot see into.
    """
    with lock.open("r+b") as file:
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        lock_type, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
    return 0 if lock_type == fcntl.F_UNLCK else max(int(pid), 0)
