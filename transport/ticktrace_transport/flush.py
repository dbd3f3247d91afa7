"""Sends a flush through every stage, and waits for the trace sink's answer."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing

from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Flush, Flushed
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log, LogEntry

_FIRST_RESEND_SECONDS = 15  # It doubles each time.
_POLL_SECONDS = 0.2


def send_flush(log: Log, job: str) -> str:
    """Puts a flush behind all that is on `raw` now, and returns its id."""
    flush = Flush(uuid.uuid4().hex, job, part=0, parts=1)
    (value,) = codec.encode(Topic.RAW, flush)
    partitions = range(log.partitions(Topic.RAW))
    log.append([LogEntry(Topic.RAW, partition, value) for partition in partitions])
    return flush.id


def flush_and_wait(log: Log, jobs: Iterable[str], keep_waiting: Callable[[], bool]) -> bool:
    """Waits until all that `raw` holds of these jobs is in the store, and returns whether it is.

    It gives up once `keep_waiting` returns False. A worker that restarts forgets the parts of a
    flush that it has counted, so a new flush is sent now and then. The first to complete will do.
    """
    timeline_partitions = log.partitions(Topic.TIMELINE)
    waiting_jobs = set(jobs)
    sent_ids: set[str] = set()
    answered_partitions: dict[str, set[int]] = defaultdict(set)  # by the flush's id
    next_send_at = 0.0
    resend_seconds = _FIRST_RESEND_SECONDS
    control_ends = [bound.stop for bound in log.bounds(Topic.CONTROL)]
    with closing(log.read(Topic.CONTROL, control_ends)) as control:
        while waiting_jobs and keep_waiting():
            if time.monotonic() >= next_send_at:
                sent_ids |= {send_flush(log, job) for job in waiting_jobs}
                next_send_at = time.monotonic() + resend_seconds
                resend_seconds *= 2
            for record in control.poll(_POLL_SECONDS).records:
                try:
                    answer = record.decode(Topic.CONTROL)
                except BadRecord:
                    continue
                if isinstance(answer, Flushed) and answer.id in sent_ids:
                    answered_partitions[answer.id].add(answer.partition)
                    if len(answered_partitions[answer.id]) == timeline_partitions:
                        waiting_jobs.discard(answer.job)
    return not waiting_jobs
