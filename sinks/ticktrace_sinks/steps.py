"""The step sink: stores each job's summaries, and the incidents of the jobs that are running."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ticktrace_schemas import metrics
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.incident import Incident
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import StreamRole, StreamState
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.steps import Steps
from ticktrace_schemas.summary import Summary, Tally
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.buffering import Buffer, Committer
from ticktrace_store import catalogue, incidents, summaries
from ticktrace_store.files import StoreFiles
from ticktrace_store.incidents import JobIncidents

MAX_BYTES = 64_000_000  # of one job's summaries, as they are in memory
_MAX_TOTAL_BYTES = 256_000_000
_SECONDS_AFTER_END = 1.0  # in which the other ranks end too


@dataclass
class _Buffer(Buffer):
    due_at: float = 0.0
    summaries: list[Summary] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)


class StepSink(Stage):
    """Buffers summaries by job, and holds their offsets until they are stored."""

    name = "steps"
    topic = Topic.STEPS

    def __init__(self, files: StoreFiles, max_seconds: float, max_bytes: int = MAX_BYTES) -> None:
        """Raises RetryLater while the store is away, and BadInput for one that is unsafe."""
        files.check()
        self._files = files
        self._max_seconds = max_seconds
        self._max_bytes = max_bytes
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._committer = Committer(self.name, files)
        self._stored_rows = 0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        now = time.monotonic()
        for delivery in deliveries:
            message = delivery.message
            if not isinstance(message, Summary | Incident):
                continue
            new = _Buffer(delivery.offset, due_at=now + self._max_seconds)
            buffer = self._buffers.setdefault((delivery.partition, message.job), new)
            buffer.next_offset = delivery.offset + 1
            if isinstance(message, Incident):
                buffer.incidents.append(message)
                continue
            if _has_ended_trainer(message):
                buffer.due_at = min(buffer.due_at, now + _SECONDS_AFTER_END)
            tally = Tally(runs=message.tally.runs)
            buffer.summaries.append(
                Summary(message.job, message.steps, message.evidence, None, tally)
            )
            buffer.size += buffer.summaries[-1].size_bytes()
        return []

    def poll(self) -> list[Output]:
        """Stores incidents at once, and the buffers that are due, the largest first."""
        total = sum(buffer.size for buffer in self._buffers.values())
        for key, buffer in sorted(self._buffers.items(), key=lambda item: -item[1].size):
            is_full = buffer.size >= self._max_bytes or total >= _MAX_TOTAL_BYTES
            if is_full or time.monotonic() >= buffer.due_at:
                total -= buffer.size if self._commit_unless_stuck(*key) else 0
            elif buffer.incidents:
                store = partial(self._store_incidents, key[1], buffer)
                self._committer.commit_unless_stuck(key[1], buffer, store)
        if total >= _MAX_TOTAL_BYTES:
            raise RetryLater("the jobs that cannot be stored have filled the sink")
        return []

    def close(self) -> list[Output]:
        for key in list(self._buffers):
            self._commit_unless_stuck(*key)
        return []

    def oldest_held_offset(self, partition: int) -> int | None:
        offsets = (each.first_offset for key, each in self._buffers.items() if key[0] == partition)
        return min(offsets, default=None)

    def revoke(self, partition: int) -> None:
        self._buffers = {key: each for key, each in self._buffers.items() if key[0] != partition}

    def samples(self) -> Iterator[Sample]:
        yield Sample(metrics.STEPS_STORED, (), self._stored_rows)

    def _commit_unless_stuck(self, partition: int, job: str) -> bool:
        commit = partial(self._commit, partition, job)
        return self._committer.commit_unless_stuck(job, self._buffers[partition, job], commit)

    def _commit(self, partition: int, job: str) -> None:
        """Stores a buffer. Each part may be repeated: the buffer is held until all are done."""
        buffer = self._buffers[partition, job]
        self._store_incidents(job, buffer)
        of_steps, of_evidence = summaries.chains(self._files, job, self._committer.note_damage)
        steps = Steps.join([summary.steps for summary in buffer.summaries])
        stored = of_steps.append(partial(summaries.new_steps, job, steps), buffer.next_offset)
        self._stored_rows += stored.rows
        of_evidence.append(partial(summaries.new_evidence, buffer.summaries), buffer.next_offset)
        catalogue.mark_changed(self._files, job)
        del self._buffers[partition, job]

    def _store_incidents(self, job: str, buffer: _Buffer) -> None:
        if buffer.incidents:
            change = partial(_with_live, buffer.incidents)
            incidents.update(self._files, job, change, self._committer.note_damage)
            catalogue.mark_changed(self._files, job)
            buffer.incidents = []


def _has_ended_trainer(summary: Summary) -> bool:
    if not summary.heartbeats:
        return False
    streams = summary.heartbeats.streams
    has_ended = (streams["state"] > StreamState.RUNNING) & (streams["role"] == StreamRole.TRAINER)
    return bool(has_ended.any())


def _with_live(live: list[Incident], stored: JobIncidents) -> JobIncidents:
    """Takes each look at a fault that is the latest, unless its attempt is over and diagnosed."""
    by_id = {incident.id: incident for incident in stored.incidents}
    for incident in live:
        conclusion = stored.concluded.get(incident.stream)
        if conclusion and conclusion.state != "running":
            continue
        of_attempt = (each for each in by_id.values() if each.stream == incident.stream)
        known = by_id.get(incident.id) or next(filter(incident.is_same_fault, of_attempt), None)
        if not known:
            by_id[incident.id] = incident
        elif incident.updated_ns > known.updated_ns:
            by_id[known.id] = incident.after(known)
    return replace(stored, incidents=list(by_id.values()))
