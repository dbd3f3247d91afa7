"""What `summarize` makes of a job's events: all that diagnosis and the metrics need of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, distinct_strings
from ticktrace_schemas.columns import MAX_ROWS
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import Steps

# The spans whose time is counted for each rank. Each has the column `NAME_ns` in RUN.
TIMED_PHASES = ("data", "forward", "backward", "optimizer", "collective")
# Consecutive events, or flows, of one stream.
RUN = rows.layout(
    u8="stream",
    i8=" ".join(["first_index", *(f"{phase}_ns" for phase in TIMED_PHASES)]),
    u4="count source rank",
    u1="is_flow",
)
# The spans, or flows, of one name whose durations are in one bucket of the histograms.
BUCKET = rows.layout(f8="seconds", u4="source name count skewed", u1="bucket is_flow")


@dataclass(frozen=True, slots=True, eq=False)
class Tally:
    """Which events have been summarized, and how long they took.

    A *source* is one record of `timeline`. Whoever has had any of a source's events leaves out all
    of its buckets, so no event counts twice.
    """

    names: list[str] = field(default_factory=lambda: [""])
    runs: SparseTable = field(default_factory=lambda: SparseTable(RUN))
    buckets: SparseTable = field(default_factory=lambda: SparseTable(BUCKET))

    def size_bytes(self) -> int:
        """The bytes that it takes in memory, which is never much less than in a record."""
        name_bytes = len(" ".join(self.names).encode())
        return self.runs.size_bytes() + self.buckets.size_bytes() + name_bytes

    def split(self, max_bytes: int) -> Iterator["Tally"]:
        """Yields it in parts that fit a record. Only a source that is too large is divided."""
        if self.size_bytes() <= max_bytes and max(len(self.runs), len(self.buckets)) <= MAX_ROWS:
            yield self
            return
        run_sources = self.runs["source"]
        sources = np.unique(run_sources)
        if len(sources) > 1:
            middle = sources[len(sources) // 2]
            in_first = run_sources < middle, self.buckets["source"] < middle
        else:
            in_first = _first_half(len(self.runs)), _first_half(len(self.buckets))
        for runs, buckets in (in_first, (~in_first[0], ~in_first[1])):
            yield from self._part(runs, buckets).split(max_bytes)

    def _part(self, has_run: Array, has_bucket: Array) -> "Tally":
        buckets = self.buckets.where(has_bucket)
        names, numbers = distinct_strings(self.names, np.r_[0, buckets["name"]])
        return Tally(names, self.runs.where(has_run), buckets.replace(name=numbers[1:]))


def _first_half(length: int) -> Array:
    return np.arange(length) < length // 2


@dataclass(frozen=True, slots=True, eq=False)
class Summary:
    """Some of one job's events in short. Its parts are to be taken in the order of its fields."""

    job: str
    steps: Steps = field(default_factory=Steps)
    evidence: Batch | None = None  # the few events that diagnosis reads as they are
    last_spans: Batch | None = None  # of the streams that stand still; some may come again
    tally: Tally = field(default_factory=Tally)
    heartbeats: Batch | None = None  # the streams' reports, with their open spans

    def __bool__(self) -> bool:
        has_batch = bool(self.evidence or self.last_spans or self.heartbeats)
        return has_batch or len(self.steps) + len(self.tally.runs) > 0

    def size_bytes(self) -> int:
        """The bytes that it takes in memory, which is never much less than in a record."""
        parts = (self.steps, self.evidence, self.last_spans, self.tally, self.heartbeats)
        return sum(part.size_bytes() for part in parts if part is not None)

    def split(self, max_bytes: int) -> Iterator["Summary"]:
        """Yields summaries that each fit a record, with the same content in the same order."""
        tables = (self.steps.rows, self.steps.collectives, self.tally.runs, self.tally.buckets)
        if self.size_bytes() <= max_bytes and max(map(len, tables)) <= MAX_ROWS:
            yield self
            return
        job = self.job
        if len(self.steps):
            yield from (Summary(job, steps=part) for part in self.steps.split(max_bytes))
        if self.evidence:
            yield from (Summary(job, evidence=part) for part in _parts(self.evidence, max_bytes))
        if self.last_spans:
            yield from (
                Summary(job, last_spans=part) for part in _parts(self.last_spans, max_bytes)
            )
        if len(self.tally.runs):
            yield from (Summary(job, tally=part) for part in self.tally.split(max_bytes))
        if self.heartbeats:
            yield from (
                Summary(job, heartbeats=part) for part in _parts(self.heartbeats, max_bytes)
            )


def _parts(batch: Batch, max_bytes: int) -> Iterator[Batch]:
    for part in batch.split(max_bytes):
        yield part if len(part.events) > 1 else part.shortened(max_bytes)
