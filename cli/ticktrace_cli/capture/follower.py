"""Follows one job on `timeline` as it runs: its processes, their steps, their answers."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ticktrace._shared.request_file import ANSWER
from ticktrace_schemas import rows, status
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Barriers, Flush
from ticktrace_schemas.rows import Kind
from ticktrace_schemas.status import Status
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.requests.pace import Pace
from ticktrace_transport.log import Log


class Follower:
    """From now on. It compares no clock of the job's with this machine's."""

    def __init__(self, log: Log, job: str) -> None:
        self.streams: dict[str, Status] = {}
        self.paces: dict[str, Pace] = defaultdict(Pace)
        self.answers: dict[str, list[dict[str, Any]]] = defaultdict(list)  # by stream
        self._job, self._barriers = job, defaultdict[int, Barriers](Barriers)
        self._flushed: dict[str, set[int]] = defaultdict(set)
        ends = [bound.stop for bound in log.bounds(Topic.TIMELINE)]
        self._partitions, self._reader = len(ends), log.read(Topic.TIMELINE, ends)

    def until(self, holds: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not holds():
            if time.monotonic() >= deadline:
                return False
            for record in self._reader.poll(0.2).records:
                with suppress(BadRecord):
                    self._take(record.partition, record.decode(Topic.TIMELINE))
        return True

    def has_flushed(self, flush: str) -> bool:
        return len(self._flushed[flush]) == self._partitions

    def close(self) -> None:
        self._reader.close()

    def _take(self, partition: int, message: object) -> None:
        if isinstance(message, Flush) and self._barriers[partition].completes(message):
            self._flushed[message.id].add(partition)
        if not isinstance(message, Batch) or message.job != self._job:
            return
        events, ids = message.events, message.for_each_event(message.streams["id"])
        steps = np.where(events["kind"] == Kind.FLOW, rows.NO_STEP, events["step"])
        latest = {f"{n:016x}": int(steps[at].max()) for n, at in rows.groups(ids).items()}
        for report in status.reports(message):
            status.merge(self.streams, [report])
            step = max(report.step, latest.get(report.stream, rows.NO_STEP))
            self.paces[report.stream].see(report.seen_ns / 1e9, step)
        for at in np.flatnonzero(events["kind"] == Kind.MARK).tolist():
            if message.strings[events["name"][at]] == ANSWER:
                with suppress(ValueError):
                    answer = json.loads(message.strings[events["args"][at]])
                    self.answers[f"{ids[at]:016x}"].append(answer)
