"""Reads a job: what the store has, with the log's tail on top."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import NO_STEP, Flag
from ticktrace_schemas.status import Status
from ticktrace_store import extent
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import Files
from ticktrace_store.inventory import Inventory
from ticktrace_store.table import SCHEMA, to_table, with_plain_args

_EARLIEST, _LATEST = -(1 << 63), (1 << 63) - 1
_File = tuple[int, int]  # its partition and number
_TAIL: _File = (-1, 0)


class TooMany(BadInput):
    """The caller has to select less."""


@dataclass(frozen=True)
class Query:
    """Bounds include both ends. An event matches a time range if any part of it is inside."""

    streams: list[Status]
    steps: list[tuple[int, int]] = field(default_factory=list)
    since_ns: int = _EARLIEST
    until_ns: int = _LATEST
    columns: list[str] = field(default_factory=lambda: list(SCHEMA.names))
    with_stepless: bool = False  # `steps` also takes the rows in no step that are stored near them.
    most_rows: int = _LATEST  # `read` raises TooMany as soon as it has found more

    @property
    def needed(self) -> set[str]:
        return {*self.columns, "stream", "start_ns", "duration_ns", "step"}

    def keep(self, rows: pa.Table) -> pa.Table:
        start = pc.field("start_ns")
        wanted = pc.field("stream").isin(self._ids)
        wanted &= (start <= self.until_ns) & (start + pc.field("duration_ns") >= self.since_ns)
        if self.steps:
            step, within = pc.field("step"), pc.field("step").is_null() & self.with_stepless
            for first, last in self.steps:
                within |= (step >= first) & (step <= last)
            wanted &= within
        return with_plain_args(rows.filter(wanted).select(self.columns))

    def may_match(self, extent: Extent) -> bool:
        if "rank" not in (known := extent.bounds):
            return False
        (low_rank, high_rank), (first, last) = known["rank"], known["start_ns"]
        low_step, high_step = known.get("step", (0, -1))
        has_steps = not self.steps or any(a <= high_step and b >= low_step for a, b in self.steps)
        return (
            first <= self.until_ns
            and last + known["duration_ns"][1] >= self.since_ns
            and (has_steps or (self.with_stepless and extent.has_stepless))
            and any(low_rank <= stream.rank <= high_rank for stream in self.streams)
        )

    @cached_property
    def _ids(self) -> pa.Array:
        return pa.array([stream.stream for stream in self.streams], pa.string())


class JobReader:
    def __init__(self, files: Files, job: str, tail: Iterable[tuple[int, Batch]]) -> None:
        """The tail is read before the files are listed, so a commit meanwhile leaves no gap.

        Each of its batches comes with the Unix ms at which the log took it.
        """
        self.tail_problems: list[str] = []  # why the newest events may be absent, for its views
        batches, logged_ns = [], []
        for time_ms, batch in tail:
            if batch.job == job:
                batches.append(batch)
                logged_ns.append(time_ms * 10**6)
        self.inventory = Inventory(files, job)
        self._seen = self.inventory.seen()
        self._summaries: dict[_File, tuple[Cover | None, list[Extent]]] = {}
        self._tail = SCHEMA.empty_table()
        if batches:
            batch = concat(batches)
            status.merge(self.inventory.streams, status.latest(batches, logged_ns))
            self._tail = to_table(batch, self._seen.admit(batch))

    @cached_property
    def recovered(self) -> dict[str, Status]:
        """The streams whose heartbeats are lost."""
        return self.inventory.recover_streams()

    @cached_property
    def streams(self) -> dict[str, Status]:
        return self.inventory.streams | self.recovered

    def missing(self, stream: Status) -> int:
        """Events that have not arrived, or whose files are gone or have been found damaged."""
        return self._seen.missing(stream.stream, stream.events) + self.inventory.lost(stream.stream)

    def read(self, query: Query) -> pa.Table:
        """The matching rows, with the spans that are open now among them as unfinished."""
        parts, count = [], 0
        for rows in self._candidates(query):
            parts.append(query.keep(rows))
            if (count := count + len(parts[-1])) > query.most_rows:
                raise TooMany(
                    f"the selection has over {query.most_rows:,} events; choose fewer ranks, fewer"
                    " steps or a shorter time"
                )
        return pa.concat_tables(parts).unify_dictionaries()

    def scan(
        self,
        query: Query,
        progress: Callable[[int, int], None] = lambda done, total: None,
        as_recorded: bool = False,
    ) -> Iterator[tuple[pa.Table, float]]:
        """The matching events in pieces, each with a step number below which no more will come.

        Pieces are in the order of their step numbers, or with `as_recorded` in each stream's own.
        """
        by_partition = defaultdict(list)
        for file, groups in self._matching(query).items():
            for number, each in groups.items():
                least_step = each.bounds.get("step", (NO_STEP,))[0]
                by_partition[file[0]].append((least_step, each.bounds["start_ns"][0], file, number))
        tail = query.keep(self._tail)
        in_tail = pc.min(self._tail["step"]).as_py() if len(tail) else None
        in_tail = NO_STEP if in_tail is None else in_tail
        # Partitions are read side by side, so that little has to be held for the slowest.
        by_progress = [
            (at / len(own), p) for own in by_partition.values() for at, p in enumerate(own)
        ]
        by_progress.append((1, (in_tail, _LATEST, _TAIL, 0)))
        if as_recorded:
            pieces = [p for *_, p in sorted((p[0] != NO_STEP, done, p) for done, p in by_progress)]
        else:
            pieces = sorted(piece for _, piece in by_progress)
        later_steps = [float("inf"), *(piece[0] for piece in pieces[:0:-1])]
        complete_below = list(accumulate(later_steps, min))[::-1]
        for done, (_, _, file, number) in enumerate(pieces):
            read = [tail]
            if file != _TAIL:
                read = [*map(query.keep, self._read_groups(file, [number], query))]
            yield read[0] if read else tail.slice(0, 0), complete_below[done]
            progress(done + 1, len(pieces))

    def _candidates(self, query: Query) -> Iterator[pa.Table]:
        for file, groups in self._matching(query).items():
            yield from self._read_groups(file, groups, query)
        yield self._tail
        yield _open_spans(query.streams)

    def _read_groups(self, file: _File, groups: Iterable[int], query: Query) -> Iterator[pa.Table]:
        chain = self.inventory.chains[file[0]]
        with chain.passing_over_damage(), chain.open(file[1]) as (parquet, _):
            for number in groups:
                if number < parquet.num_row_groups:  # Expiry may have emptied it.
                    yield parquet.read_row_group(number, columns=query.needed)

    def _matching(self, query: Query) -> dict[_File, dict[int, Extent]]:
        """By file, in the order of writing: the row groups that may have rows."""
        found = []
        for partition, chain in self.inventory.chains.items() if query.streams else ():
            skip_from = _LATEST
            for number in reversed(self.inventory.numbers[partition]):
                if number >= skip_from:
                    continue
                with chain.passing_over_damage():
                    cover, extents = self._summary((partition, number))
                    if cover and not query.may_match(cover.extent):
                        skip_from = cover.first
                    elif groups := {n: e for n, e in enumerate(extents) if query.may_match(e)}:
                        found.append(((partition, number), groups))
        return dict(sorted(found))

    def _summary(self, file: _File) -> tuple[Cover | None, list[Extent]]:
        if file not in self._summaries:
            with self.inventory.chains[file[0]].open(file[1]) as (parquet, footer):
                self._summaries[file] = footer.cover, extent.of_groups(parquet)
        return self._summaries[file]


def _open_spans(streams: list[Status]) -> pa.Table:
    """A stream that ends has its open spans stored as events, so only a running one has any."""
    rows = [
        {
            **{name: getattr(stream, name) for name in ("job", "attempt", "rank", "host", "pid")},
            **{name: getattr(span, name) for name in ("tid", "thread", "category", "name")},
            **{"stream": stream.stream, "index": -1, "kind": "span", "args": span.args or "{}"},
            **{"process": "", "process_order": 0, "thread_order": 0, "start_ns": span.start_ns},
            "duration_ns": max(stream.seen_ns - span.start_ns, 0),
            "step": span.step if span.step >= 0 else None,
            "unfinished": True,
            "flags": span.flags | Flag.UNFINISHED,
        }
        for stream in streams
        for span in stream.open_spans
    ]
    return pa.Table.from_pylist(rows, SCHEMA)
