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
from ticktrace_transport.log import Entry, Log

_SEND_AGAIN_SECONDS = 15


def send_flush(log: Log, job: str) -> str:
    """Puts a flush behind all that is on `raw` now, and gives its id."""
    flush = Flush(uuid.uuid4().hex, job, part=0, parts=1)
    (value,) = codec.encode(Topic.RAW, flush)
    log.append([Entry(Topic.RAW, n, value) for n in range(log.partitions(Topic.RAW))])
    return flush.id


def flush_and_wait(log: Log, jobs: Iterable[str], keep_waiting: Callable[[], bool]) -> bool:
    """True once all that `raw` holds of these jobs is in the store.

    A worker that restarts forgets the parts of a flush that it has counted, so a new flush is
    sent now and then. Whichever completes first will do.
    """
    partitions, waiting = log.partitions(Topic.TIMELINE), set(jobs)
    sent: set[str] = set()
    answers: dict[str, set[int]] = defaultdict(set)
    send_at, pause = 0.0, _SEND_AGAIN_SECONDS
    ends = [bound.stop for bound in log.bounds(Topic.CONTROL)]
    with closing(log.read(Topic.CONTROL, ends)) as control:
        while waiting and keep_waiting():
            if time.monotonic() >= send_at:
                sent |= {send_flush(log, job) for job in waiting}
                send_at, pause = time.monotonic() + pause, 2 * pause
            for record in control.poll(0.2).records:
                try:
                    answer = record.decode(Topic.CONTROL)
                except BadRecord:
                    continue
                if isinstance(answer, Flushed) and answer.id in sent:
                    answers[answer.id].add(answer.partition)
                    if len(answers[answer.id]) == partitions:
                        waiting.discard(answer.job)
    return not waiting
