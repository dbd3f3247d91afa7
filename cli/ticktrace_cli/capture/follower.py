"""Follows one job on `timeline` as it runs: its processes, their steps, their answers."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ticktrace._shared.request_file import ANSWER_MARK
from ticktrace_schemas import rows, status, timeline_keys
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import BarrierTracker, Flush
from ticktrace_schemas.rows import Array, EventKind
from ticktrace_schemas.status import StreamStatus
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.requests.pace import PaceEstimator
from ticktrace_transport.log import Log


class Follower:
    """What a job sends from now on. It compares no clock of the job's with this machine's."""

    def __init__(self, log: Log, job: str) -> None:
        # By stream.
        self.streams: dict[str, StreamStatus] = {}
        self.paces: dict[str, PaceEstimator] = defaultdict(PaceEstimator)
        self.answers: dict[str, list[dict[str, Any]]] = defaultdict(list)

        self._job = job
        self._key_prefix = timeline_keys.job_prefix(job)
        self._barriers = defaultdict[int, BarrierTracker](BarrierTracker)  # by partition
        self._flushed_partitions: dict[str, set[int]] = defaultdict(set)  # by a flush's id
        ends = [bound.stop for bound in log.bounds(Topic.TIMELINE)]
        self._partition_count = len(ends)
        self._reader = log.read(Topic.TIMELINE, ends)

    def read_until(self, condition: Callable[[], object], max_seconds: float) -> bool:
        """Reads the log until the condition is true. Returns False if the time is up first."""
        deadline = time.monotonic() + max_seconds
        while not condition():
            if time.monotonic() >= deadline:
                return False
            for record in self._reader.poll(0.2).records:
                if record.key and not record.key.startswith(self._key_prefix):
                    continue
                with suppress(BadRecord):
                    self._take(record.partition, record.decode(Topic.TIMELINE))
        return True

    def take_events(self, batch: Batch, stream_ids: Array) -> None:
        """Is given each batch of the job, with each event's stream, for a subclass to keep."""

    def has_flushed(self, flush_id: str) -> bool:
        """Whether this flush has come through on every partition."""
        return len(self._flushed_partitions[flush_id]) == self._partition_count

    def close(self) -> None:
        """Closes its reader of the log."""
        self._reader.close()

    def _take(self, partition: int, message: object) -> None:
        if isinstance(message, Flush) and self._barriers[partition].completes(message):
            self._flushed_partitions[message.id].add(partition)
        if isinstance(message, Batch) and message.job == self._job:
            stream_ids = message.per_event(message.streams["id"])
            self._note_progress(message, stream_ids)
            self._note_answers(message, stream_ids)
            self.take_events(message, stream_ids)

    def _note_progress(self, batch: Batch, stream_ids: Array) -> None:
        steps = np.where(batch.events["kind"] == EventKind.FLOW, rows.NO_STEP, batch.events["step"])
        newest_steps = {
            f"{stream_id:016x}": int(steps[positions].max())
            for stream_id, positions in rows.positions_by_key(stream_ids).items()
        }
        for heartbeat in status.reports(batch):
            status.merge_reports(self.streams, [heartbeat])
            step = max(heartbeat.step, newest_steps.get(heartbeat.stream, rows.NO_STEP))
            self.paces[heartbeat.stream].observe(heartbeat.seen_ns / 1e9, step)

    def _note_answers(self, batch: Batch, stream_ids: Array) -> None:
        events = batch.events
        for position in np.flatnonzero(events["kind"] == EventKind.MARK).tolist():
            if batch.strings[events["name"][position]] == ANSWER_MARK:
                with suppress(ValueError):
                    answer = json.loads(batch.strings[events["args"][position]])
                    self.answers[f"{stream_ids[position]:016x}"].append(answer)
