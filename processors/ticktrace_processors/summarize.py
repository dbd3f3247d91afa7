"""`timeline` to `steps`: each step becomes one row, and the rest is counted or passed on.

What this holds is a cache of the log, as with `pair`. It commits the oldest offset that it holds,
and a successor rebuilds by reading from there. Rows that are made again keep their identity.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ticktrace_analysis.errors import ErrorLog
from ticktrace_analysis.summaries.summarizer import Source, Summarizer
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.summary import Summary
from ticktrace_schemas.topics import Topic, partition_of

MAX_SPANS = 5_000_000
_LOOK_SECONDS = 1.0


class Summarize(Stage):
    """Holds the spans of the steps in progress, and sends each job's summaries to one partition."""

    name = "summarize"
    topic = Topic.TIMELINE
    writes_dead_letters = False
    # Added to a deployment, it would else pass off days of old jobs as news, and be late with
    # the running ones. What it passes over is summed up from the store.
    first_lookback_records = 600

    def __init__(self, steps_partitions: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._steps_partitions = steps_partitions
        self._clock = clock
        self._jobs: dict[str, Summarizer] = {}
        self._errors = ErrorLog()
        self._look_at = 0.0
        self._held_spans = 0
        self._evicted_spans = 0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """Sums up each job's batches together."""
        now = self._clock()
        sources = defaultdict(list)
        for delivery in deliveries:
            batch = delivery.message
            if isinstance(batch, Batch):
                sources[batch.job].append(Source(batch, delivery.partition, delivery.offset))
        outputs = []
        for job, of_job in sources.items():
            if job not in self._jobs:
                self._jobs[job] = Summarizer(job)
            outputs += self._ask(job, partial(Summarizer.take, sources=of_job, now=now))
        self._make_room(sources)
        return outputs

    def poll(self) -> list[Output]:
        """Every second, passes on what silent streams have left, and lets go of old spans."""
        if self._clock() < self._look_at:
            return []
        self._look_at = self._clock() + _LOOK_SECONDS
        return self._look_around()

    def drain(self) -> list[Output]:
        """Closes the steps that wait for their devices."""
        return self._look_around(is_last_look=True)

    def close(self) -> list[Output]:
        """Lets go of the streams that have ended, so that no successor reads them again."""
        return self._look_around()

    def oldest_held_offset(self, partition: int) -> int | None:
        """Returns the offset of the oldest record whose spans are held."""
        now = self._clock()
        offsets = (job.oldest_held_offset(partition, now) for job in self._jobs.values())
        return min((offset for offset in offsets if offset is not None), default=None)

    def revoke(self, partition: int) -> None:
        """Forgets a partition's streams, which its next owner reads again."""
        for job in self._jobs.values():
            job.revoke(partition)

    def samples(self) -> Iterator[Sample]:
        """Yields how many spans are held, and how many were let go at the cap."""
        yield Sample(metrics.SPANS_HELD, (), self._held_spans)
        yield Sample(metrics.SPANS_EVICTED, (), self._evicted_spans)

    def _look_around(self, is_last_look: bool = False) -> list[Output]:
        now = self._clock()
        outputs = []
        for job in list(self._jobs):
            outputs += self._ask(job, lambda summarizer: summarizer.look_around(now, is_last_look))
        self._jobs = {name: job for name, job in self._jobs.items() if not job.is_empty}
        self._held_spans = sum(job.span_count() for job in self._jobs.values())
        return outputs

    def _ask(self, job: str, summarize: Callable[[Summarizer], Summary]) -> list[Output]:
        """The job's summary as outputs. An exception costs that job what is held of it."""
        summary = None
        with self._errors.guard_source("summarize"):
            summary = summarize(self._jobs[job])
        if summary is None:
            self._jobs[job] = Summarizer(job)
        partition = partition_of(job, self._steps_partitions)
        return [Output(Topic.STEPS, partition, summary)] if summary else []

    def _make_room(self, grown: Iterable[str]) -> None:
        """Above the cap, the job with the most spans loses its closed steps', then its oldest."""
        if sum(job.span_count() for job in self._jobs.values()) <= MAX_SPANS:
            return
        for name in grown:
            self._jobs[name].let_go(keeps_closed=False)
        while sum(job.span_count() for job in self._jobs.values()) > MAX_SPANS:
            largest = max(self._jobs.values(), key=Summarizer.span_count)
            count = largest.span_count()
            largest.give_up_oldest()
            self._evicted_spans += count - largest.span_count()
