"""The host's CPU, memory, disk and network, as counters of each job that trains on it."""

import os
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from ticktrace._shared import layout
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import EventKind, StreamRole, StreamState
from ticktrace_shipper.host_meters import HostMeter, HostSample, new_meters
from ticktrace_shipper.ring_file import RingFile

CATEGORY = "host"
_MAX_UNSENT_SAMPLES = 50_000  # in one stream
_MAX_ENDED_STREAMS = 64
# Trainers whose identities agree in these fields train together.
_TRAINING_FIELDS = ("job", "attempt", "launch", "rendezvous", "world_size")


class HostSampler:
    """Samples the host, and keeps a stream of the samples for each training on it.

    With a period of 0, samples are taken only for a capture that asks for them.
    """

    def __init__(self, period_seconds: float) -> None:
        self._period_ns = period_seconds * 1e9
        self._meters: list[HostMeter] = []
        self._trainer_count = 0  # at the last `update`
        self._streams: dict[int, _HostStream] = {}  # by the stream id of the training's lowest rank
        self._ended_streams: deque[_HostStream] = deque(maxlen=_MAX_ENDED_STREAMS)  # unreported

    def is_due(self, rings: Sequence[RingFile]) -> bool:
        """Returns whether `update` would have anything to do, given the same rings as last time."""
        trainer_count = 0
        for ring in rings:
            header = ring.header
            if header[layout.DETAIL]:
                return True
            trainer_count += header[layout.ROLE] == layout.TRAINER
        return trainer_count != self._trainer_count or any(map(self._is_meter_due, self._meters))

    def update(self, rings: Sequence[RingFile]) -> None:
        """Begins and ends streams as trainings come and go, and takes the samples that are due."""
        trainers = [ring for ring in rings if ring.is_trainer]
        self._trainer_count = len(trainers)
        leaders = _lowest_ranks(trainers)
        for stream_id in self._streams.keys() - {leader.stream_id for leader in leaders}:
            stream = self._streams.pop(stream_id)
            stream.has_ended = True
            if stream.shipped_count or stream.unsent:
                self._ended_streams.append(stream)

        requested_meters = 0  # a bit for each meter that a capture wants sampled in every turn
        for ring in trainers:
            requested_meters |= ring.header[layout.DETAIL]
        if not trainers or not (self._period_ns or requested_meters):
            self._meters = []
            return
        self._streams = {
            leader.stream_id: self._streams.get(leader.stream_id) or _HostStream(leader)
            for leader in leaders
        }
        self._sample(requested_meters)

    def batches(self, is_heartbeat: bool) -> list[Batch]:
        """Returns the batches of ended streams, and at a heartbeat those of running ones too."""
        return [stream.batch() for stream in self._due_streams(is_heartbeat)]

    def acknowledge(self, is_heartbeat: bool) -> None:
        """Forgets the samples that `batches` has just returned, as they are now safe."""
        for stream in self._due_streams(is_heartbeat):
            stream.shipped_count += len(stream.unsent)
            stream.unsent = []
        self._ended_streams.clear()

    def _sample(self, requested_meters: int) -> None:
        if not self._meters:
            self._meters = new_meters()
        for bit, meter in enumerate(self._meters):
            is_requested = requested_meters & (1 << bit)
            if not (is_requested or self._is_meter_due(meter)):
                continue
            is_first = not meter.sampled_ns
            samples = meter.sample()
            if not is_first:  # The first only sets the base for rates.
                for stream in self._streams.values():
                    stream.add(samples)

    def _is_meter_due(self, meter: HostMeter) -> bool:
        return 0 < self._period_ns <= time.monotonic_ns() - meter.sampled_ns

    def _due_streams(self, is_heartbeat: bool) -> list["_HostStream"]:
        due = list(self._ended_streams)
        if is_heartbeat:
            due += [stream for stream in self._streams.values() if stream.unsent]
        return due


class _HostStream:
    """One training's stream of samples, which lasts as long as its lowest rank on this host."""

    def __init__(self, leader: RingFile) -> None:
        self.unsent: list[HostSample] = []
        self.shipped_count = 0
        self.has_ended = False
        self._dropped_count = 0
        self._identity = leader.identity
        self._id = int.from_bytes(os.urandom(8))
        first_anchor = leader.anchors[0]
        self._origin_ns = int(first_anchor["wall_ns"]) - int(first_anchor["monotonic_ns"])
        self._started_ns = self._origin_ns + time.monotonic_ns()

    def add(self, samples: list[HostSample]) -> None:
        if len(self.unsent) < _MAX_UNSENT_SAMPLES:
            self.unsent += samples
        else:
            self._dropped_count += len(samples)

    def batch(self) -> Batch:
        """Returns the unsent samples as a raw batch, in which a tick is a monotonic nanosecond."""
        strings = StringTable()
        values = np.array([sample.value for sample in self.unsent], np.float64)
        events = np.zeros(len(self.unsent), rows.RAW_EVENT)
        events["index"] = self.shipped_count + np.arange(len(events))
        events["start"] = [sample.monotonic_ns for sample in self.unsent]
        events["name"] = [strings(sample.name) for sample in self.unsent]
        events["payload"] = values.view(np.uint64)
        events["kind"] = EventKind.COUNTER
        events["step"] = rows.NO_STEP
        events["category"] = strings(CATEGORY)
        report = {
            **rows.identity_columns(self._identity, strings),
            "id": self._id,
            "pid": 0,
            "parent_pid": self._identity["pid"],
            "role": StreamRole.HOST,
            "state": StreamState.FINISHED if self.has_ended else StreamState.RUNNING,
            "step": rows.NO_STEP,
            "events": self.shipped_count + len(events),
            "dropped": self._dropped_count,
            "origin_ns": self._origin_ns,
            "started_ns": self._started_ns,
            "seen_ns": self._origin_ns + time.monotonic_ns(),
        }
        thread = rows.single_row(rows.THREAD, {"name": strings(CATEGORY)})
        anchor = rows.single_row(rows.ANCHOR, {"rate_ns": 1, "rate_ticks": 1})
        stream = rows.single_row(rows.STREAM, report)
        return Batch(strings.table(), stream, thread, Columns.of(events), anchor)


def _lowest_ranks(trainers: list[RingFile]) -> list[RingFile]:
    """Returns each training's lowest rank. Several rings with that rank are several trainings."""
    lowest_by_training: dict[object, list[RingFile]] = {}
    for ring in sorted(trainers, key=lambda ring: ring.identity["rank"]):
        training = tuple(ring.identity.get(name) for name in _TRAINING_FIELDS)
        lowest = lowest_by_training.setdefault(training, [])
        if not lowest or lowest[0].identity["rank"] == ring.identity["rank"]:
            lowest.append(ring)
    return [ring for rings in lowest_by_training.values() for ring in rings]
