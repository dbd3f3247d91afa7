"""The host's CPU, memory, disk and network, as counters of each job that trains on it."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import psutil

from ticktrace._shared import layout
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Kind, Role, State
from ticktrace_shipper.ring_file import RingFile

CATEGORY = "host"
_MOST_WAITING = 50_000
_OF_A_TRAINING = ("job", "attempt", "launch", "rendezvous", "world_size")

_Values = dict[str, float]
_Sample = tuple[int, str, float]  # monotonic ns, name, value


def _cpu() -> _Values:
    times = psutil.cpu_times()._asdict()
    total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)
    waiting = times.get("iowait", 0)
    return {"": total, "busy": total - times["idle"] - waiting, "iowait": waiting}


def _memory() -> _Values:
    memory = psutil.virtual_memory()
    return {"used": memory.total - memory.available, "available": memory.available}


def _disk() -> _Values:
    counts = psutil.disk_io_counters(nowrap=False)
    return {"read": counts.read_bytes, "write": counts.write_bytes} if counts else {}


def _network() -> _Values:
    cards = psutil.net_io_counters(pernic=True, nowrap=False)
    counts = [count for name, count in cards.items() if name != "lo"]
    return {"receive": sum(c.bytes_recv for c in counts), "send": sum(c.bytes_sent for c in counts)}


class _Meter:
    def __init__(self, group: str, read: Callable[[], _Values]) -> None:
        self._group, self._read = group, read
        self._last: _Values = {}
        self.read_ns = 0

    def sample(self) -> list[_Sample]:
        """Rates and shares are those since the last call."""
        last, since_ns, self.read_ns, now = self._last, self.read_ns, time.monotonic_ns(), {}
        with suppress(OSError, NotImplementedError, ValueError):  # A sandbox may hide the file.
            now = self._last = self._read()
        grown = {name: max(value - last[name], 0) for name, value in now.items() if name in last}
        if self._group == "memory":
            values, unit = now, "bytes"
        elif self._group == "cpu":
            total, unit = grown.pop("", 0), "percent"
            values = {name: min(100 * part / total, 100) for name, part in grown.items() if total}
        else:
            seconds, unit = (self.read_ns - since_ns) / 1e9, "bytes_per_second"
            values = {name: amount / seconds for name, amount in grown.items()}
        return [(self.read_ns, f"{self._group}_{name}_{unit}", v) for name, v in values.items()]


class _JobSamples:
    """One stream, which lasts as long as the job's lowest rank on this host."""

    def __init__(self, lead: RingFile) -> None:
        self.identity, self.id = lead.identity, int.from_bytes(os.urandom(8))
        first = lead.anchors[0]
        self.origin_ns = int(first["wall_ns"]) - int(first["monotonic_ns"])
        self.started_ns = self.origin_ns + time.monotonic_ns()
        self.waiting: list[_Sample] = []
        self.shipped = self.dropped = 0
        self.has_ended = False

    def add(self, samples: list[_Sample]) -> None:
        if len(self.waiting) < _MOST_WAITING:
            self.waiting += samples
        else:
            self.dropped += len(samples)

    def batch(self) -> Batch:
        strings, events = Strings(), np.zeros(len(self.waiting), rows.RAW_EVENT)
        events["index"] = self.shipped + np.arange(len(events))
        events["start"] = [ns for ns, _, _ in self.waiting]
        events["name"] = [strings(name) for _, name, _ in self.waiting]
        events["payload"] = np.array([v for _, _, v in self.waiting], np.float64).view(np.uint64)
        events["kind"], events["step"] = Kind.COUNTER, rows.NO_STEP
        events["category"] = strings(CATEGORY)
        report = {
            **rows.identity_columns(self.identity, strings),
            "parent_pid": self.identity["pid"],
            **{"id": self.id, "pid": 0, "role": Role.HOST, "step": rows.NO_STEP},
            **{"events": self.shipped + len(events), "dropped": self.dropped},
            **{"started_ns": self.started_ns, "origin_ns": self.origin_ns},
            "seen_ns": self.origin_ns + time.monotonic_ns(),
            "state": State.FINISHED if self.has_ended else State.RUNNING,
        }
        thread = rows.one(rows.THREAD, {"name": strings(CATEGORY)})
        anchor = rows.one(rows.ANCHOR, {"rate_ns": 1, "rate_ticks": 1})
        stream = rows.one(rows.STREAM, report)
        return Batch(strings.table(), stream, thread, Columns.of(events), anchor)


def _leads(trainers: list[RingFile]) -> list[RingFile]:
    """The lowest rank of each training. Several that have that rank are several trainings."""
    lowest: dict[object, list[RingFile]] = {}
    for ring in sorted(trainers, key=lambda ring: ring.identity["rank"]):
        key = tuple(ring.identity.get(name) for name in _OF_A_TRAINING)
        known = lowest.setdefault(key, [])
        if not known or known[0].identity["rank"] == ring.identity["rank"]:
            known.append(ring)
    return [ring for rings in lowest.values() for ring in rings]


class HostSamples:
    def __init__(self, seconds: float) -> None:
        """With 0 seconds, samples are taken only for a capture that asks for them."""
        self._period_ns = seconds * 1e9
        self._jobs: dict[int, _JobSamples] = {}
        self._meters: list[_Meter] = []
        self._unsent: deque[_JobSamples] = deque(maxlen=64)  # of jobs that have ended

    def turn(self, rings: Sequence[RingFile]) -> None:
        trainers = [ring for ring in rings if ring.is_trainer]
        leads = _leads(trainers)
        for gone in self._jobs.keys() - {lead.stream for lead in leads}:
            job = self._jobs.pop(gone)
            job.has_ended = True
            if job.shipped or job.waiting:
                self._unsent.append(job)
        detail = 0
        for ring in trainers:
            detail |= ring.header[layout.DETAIL]
        if not trainers or not (self._period_ns or detail):
            self._meters = []
            return
        self._jobs = {r.stream: self._jobs.get(r.stream) or _JobSamples(r) for r in leads}
        readers = {"cpu": _cpu, "memory": _memory, "disk": _disk, "network": _network}
        self._meters = self._meters or [_Meter(*reader) for reader in readers.items()]
        for bit, meter in enumerate(self._meters):  # in the order of layout.HOST_SAMPLES
            is_first = not meter.read_ns
            if detail >> bit & 1 or 0 < self._period_ns <= time.monotonic_ns() - meter.read_ns:
                samples = meter.sample()
                for job in () if is_first else self._jobs.values():
                    job.add(samples)

    def batches(self, heartbeat: bool) -> list[Batch]:
        return [job.batch() for job in self._due(heartbeat)]

    def acknowledge(self, heartbeat: bool) -> None:
        """The last `batches` are safe."""
        for job in self._due(heartbeat):
            job.shipped, job.waiting = job.shipped + len(job.waiting), []
        self._unsent.clear()

    def _due(self, heartbeat: bool) -> list[_JobSamples]:
        return [*self._unsent, *(job for job in self._jobs.values() if heartbeat and job.waiting)]
