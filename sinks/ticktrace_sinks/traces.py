"""The trace sink: gathers each job's events, and commits them as one data file."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ticktrace_schemas import metrics, status
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import EVERY_JOB, BarrierTracker, Flush, Flushed
from ticktrace_schemas.metrics import Metric, Sample
from ticktrace_schemas.rows import EventKind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.buffering import Buffer, Committer
from ticktrace_sinks.trace_files import TraceFileWriter
from ticktrace_store import catalogue, heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles


@dataclass(frozen=True)
class Rolling:
    """When the sink commits a file, and which trace file is then made of it."""

    trace_suffix: str | None
    max_seconds: float
    max_bytes: int = 128_000_000  # of one file's events, as they are in memory
    max_total_bytes: int = 512_000_000  # of all jobs and partitions
    # How long the sink waits for its trace files when it ends; None is for ever.
    trace_wait_seconds: float | None = None


@dataclass
class _Buffer(Buffer):
    batches: list[Batch] = field(default_factory=list)
    logged_ns: list[int] = field(default_factory=list)  # of each batch
    stored: int = 0  # rows, also by a commit that failed later on


class TraceSink(Stage):
    """Buffers events by partition and job, and holds their offsets until they are stored."""

    name = "traces"
    topic = Topic.TIMELINE

    def __init__(
        self, files: StoreFiles, rolling: Rolling, on_commit: Callable[[str], None] | None = None
    ) -> None:
        """`on_commit` is told the job of each commit.

        Raises RetryLater while the store is away, and BadInput for one that is unsafe.
        """
        files.check()
        self._files = files
        self._rolling = rolling
        self._on_commit = on_commit
        suffix = rolling.trace_suffix
        self._trace_files = TraceFileWriter(files, suffix) if suffix else None
        self._trace_wait_seconds = rolling.trace_wait_seconds
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._flushes: dict[int, BarrierTracker] = defaultdict(BarrierTracker)
        self._to_answer: list[Flushed] = []
        self._counts: Counter[Metric] = Counter()
        self._committer = Committer(self.name, files)

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        for delivery in deliveries:
            partition = delivery.partition
            message = delivery.message
            if isinstance(message, Batch):
                buffer = self._buffers.setdefault(
                    (partition, message.job), _Buffer(delivery.offset)
                )
                buffer.batches.append(message)
                buffer.logged_ns.append(delivery.time_ms * 10**6)
                buffer.size += message.size_bytes()
                buffer.next_offset = delivery.offset + 1
            elif isinstance(message, Flush) and self._flushes[partition].completes(message):
                self._to_answer.append(Flushed(message.id, message.job, partition))
        return []

    def poll(self) -> list[Output]:
        """Commits the buffers that are due, the largest first, and then answers the flushes."""
        rolling = self._rolling
        now = time.monotonic()
        flushed = {(answer.partition, answer.job) for answer in self._to_answer}
        total = sum(buffer.size for buffer in self._buffers.values())
        largest_first = sorted(self._buffers.items(), key=lambda item: -item[1].size)
        for (partition, job), buffer in largest_first:
            is_full = buffer.size >= rolling.max_bytes or total >= rolling.max_total_bytes
            is_flushed = (partition, job) in flushed or (partition, EVERY_JOB) in flushed
            is_old = now - buffer.opened_at >= rolling.max_seconds
            if (is_full or is_flushed or is_old) and self._commit_unless_stuck(partition, job):
                total -= buffer.size
        if total >= rolling.max_total_bytes:
            raise RetryLater("the jobs that cannot be stored have filled the sink")
        if self._trace_files:
            self._trace_files.adopt_abandoned()
        outputs = [
            Output(Topic.CONTROL, 0, answer, f"flushed/{answer.id}/{answer.partition}".encode())
            for answer in self._to_answer
        ]
        self._to_answer = []
        return outputs

    def drain(self) -> list[Output]:
        if self._trace_files:
            self._trace_files.adopt_abandoned(is_last_call=True)
        self._trace_wait_seconds = None
        return []

    def close(self) -> list[Output]:
        for key in list(self._buffers):
            self._commit_unless_stuck(*key)
        outputs = self.poll()
        if self._trace_files:
            self._trace_files.wait(self._trace_wait_seconds)
        return outputs

    def oldest_held_offset(self, partition: int) -> int | None:
        offsets = (
            buffer.first_offset for key, buffer in self._buffers.items() if key[0] == partition
        )
        return min(offsets, default=None)

    def revoke(self, partition: int) -> None:
        self._buffers = {
            key: buffer for key, buffer in self._buffers.items() if key[0] != partition
        }
        self._flushes.pop(partition, None)

    def samples(self) -> Iterator[Sample]:
        for metric in (metrics.STORED, metrics.REPEATS):
            yield Sample(metric, (), self._counts[metric])
        stuck = {job for (_, job), buffer in list(self._buffers.items()) if buffer.retry_at}
        yield Sample(metrics.JOBS_STUCK, (), len(stuck))
        yield Sample(metrics.FILES_DAMAGED, (), len(self._committer.damaged))
        waiting = self._trace_files.waiting if self._trace_files else 0
        yield Sample(metrics.TRACE_FILES_WAITING, (), waiting)

    def _commit_unless_stuck(self, partition: int, job: str) -> bool:
        commit = partial(self._commit, partition, job)
        return self._committer.commit_unless_stuck(job, self._buffers[partition, job], commit)

    def _commit(self, partition: int, job: str) -> None:
        """Stores a buffer. Each part may be repeated: the buffer is held until all are done."""
        buffer = self._buffers[partition, job]
        chain = FileChain(self._files, job, partition, self._committer.note_damage)
        stored, newest, seen = chain.commit(buffer.batches, buffer.next_offset)
        self._counts[metrics.STORED] += stored
        buffer.stored += stored
        # After the events, so that no report in the store counts events that are yet to come.
        reports = status.latest_reports(buffer.batches, buffer.logged_ns)
        heartbeats.update(self._files, job, partition, reports, seen, self._committer.note_damage)
        catalogue.mark_changed(self._files, job)
        rows = sum(int((batch.events["kind"] != EventKind.OPEN).sum()) for batch in buffer.batches)
        self._counts[metrics.REPEATS] += rows - buffer.stored
        del self._buffers[partition, job]
        if self._trace_files and rows:
            # Repeats may be of a predecessor that died between its commit and its order.
            if stored and newest > 1 and rows > stored:
                self._trace_files.order(job, partition, newest - 1)
            self._trace_files.order(job, partition, newest)
        if self._on_commit:
            self._on_commit(job)
