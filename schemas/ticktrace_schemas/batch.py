"""A batch: events, with all the tables that they point into, so that it explains itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array

_T = TypeVar("_T")


class Strings:
    """Builds a batch's string table. Number 0 is the empty string."""

    def __init__(self, table: Sequence[str] = ("",)) -> None:
        self._numbers = dict(zip(table, count()))

    def __call__(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def table(self) -> list[str]:
        return list(self._numbers)


def distinct(strings: Sequence[str], numbers: Array) -> tuple[list[str], Array]:
    """The table of these strings, in which each stands once, and the place of each in it."""
    texts = list(map(strings.__getitem__, numbers.tolist()))
    if len(table := dict.fromkeys(texts)) == len(texts):
        return texts, np.arange(len(texts))
    return list(table), np.fromiter(map(dict(zip(table, count())).get, texts), int, len(texts))


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """`events` are RAW_EVENT on `raw`. After it they are EVENT, and need no anchors."""

    strings: list[str]
    streams: Array
    threads: Array
    events: Columns
    anchors: Array = field(default_factory=lambda: np.zeros(0, rows.ANCHOR))

    @property
    def job(self) -> str:
        """After `convert`, a batch has one job."""
        return self.strings[int(self.streams["job"][0])]

    def stream_rows(self) -> Array:
        """For each event, its row in `streams`."""
        return self.for_each_event(np.arange(len(self.streams)))

    def for_each_event(self, by_stream: Array) -> Array:
        """Takes a value for each row of `streams`, and gives each event its stream's."""
        return look_up(by_stream[self.threads["stream"]], self.events["thread"])

    def size(self) -> int:
        """In memory, which is never much less than in a record."""
        tables: int = sum(getattr(self, name).nbytes for name in rows.REFERENCES)
        return tables + len(" ".join(self.strings).encode())

    def select(self, events: Array, streams: Array | None = None) -> "Batch":
        """A copy with the events at these positions, what they point to, and `streams` too."""
        used = {
            name: np.zeros(len(getattr(self, name)), bool)
            for name in ("threads", "streams", "anchors", "strings")
        }
        used["strings"][0] = True
        if streams is not None:
            used["streams"][streams] = True
        tables: dict[str, Any] = {}
        for name in rows.REFERENCES:
            kept = events if name == "events" else np.flatnonzero(used[name])
            tables[name] = table = getattr(self, name).take(kept)
            for column, target in references(name, table):
                mark(used[target], table[column])

        moved = {name: np.cumsum(mask, dtype=np.uint32) - 1 for name, mask in used.items()}
        kept = np.flatnonzero(used["strings"])
        strings, moved["strings"][kept] = distinct(self.strings, kept)
        for name, table in tables.items():
            columns = {c: look_up(moved[target], table[c]) for c, target in references(name, table)}
            tables[name] = _with(table, columns)
        return Batch(strings, **tables)

    def with_distinct_strings(self) -> "Batch":
        """Batches that were joined have each string once for each of them."""
        strings, moved = distinct(self.strings, np.arange(len(self.strings)))
        if len(strings) == len(self.strings):
            return self
        tables = {name: getattr(self, name) for name in rows.REFERENCES}
        for name, table in tables.items():
            texts = [column for column, target in references(name, table) if target == "strings"]
            tables[name] = _with(table, {column: look_up(moved, table[column]) for column in texts})
        return Batch(strings, **tables)

    def split(self, limit: int) -> Iterator["Batch"]:
        """Batches of at most `limit` bytes, or of one event. They keep every event, in order.

        A stream's report goes with its last event, so it never counts events that are yet to come.
        """
        size = self.size()
        if size <= limit:
            yield self
            return
        owners, lasts = self.stream_rows(), np.full(len(self.streams), -1)
        np.maximum.at(lasts, owners, np.arange(len(owners)))
        idle, none = np.flatnonzero(lasts < 0), np.zeros(0, int)
        if len(self.events) + len(idle) <= 1:
            yield self.select(np.arange(len(self.events)), idle)
            return
        parts = size * 11 // (limit * 10) + 1
        for events in np.array_split(np.arange(len(self.events)), min(parts, len(owners) + 1)):
            if len(events):
                streams = self.streams.copy()
                streams["state"][lasts > events[-1]] = rows.State.UNREPORTED
                yield from replace(self, streams=streams).select(events).split(limit)
        for streams in np.array_split(idle, min(parts, len(idle) + 1)):
            if len(streams):
                yield from self.select(none, streams).split(limit)

    def shortened(self, limit: int) -> "Batch":
        """Gives up its longest texts until it fits. No producer of ours makes so large an event."""
        batch = self
        while batch.size() > limit:
            strings = list(batch.strings)
            strings[strings.index(max(strings, key=len))] = '{"args":"<too large>"}'
            batch = replace(batch, strings=strings)
        return batch


def _with(table: Any, columns: dict[str, Array]) -> Any:
    if isinstance(table, Columns):
        return table.replace(**columns)
    table = rows.join([table])
    for column, numbers in columns.items():
        table[column] = numbers
    return table


def in_chunks(items: Sequence[_T], size: Callable[[_T], int], most: int) -> Iterator[Sequence[_T]]:
    """Consecutive items whose sizes add up to `most` or less, or one that is larger."""
    first = total = 0
    for number, added in enumerate(map(size, items)):
        if total + added > most and number > first:
            yield items[first:number]
            first, total = number, 0
        total += added
    if items:
        yield items[first:]


def mark(used: Array, numbers: Array) -> None:
    used[numbers[:1] if _constant(numbers) else numbers.astype(np.intp)] = True


def look_up(table: Array, numbers: Array) -> Array:
    """`table[numbers]`, quicker where they are all the same, as most columns are."""
    return np.full(len(numbers), table[numbers[0]]) if _constant(numbers) else table.take(numbers)


def _constant(numbers: Array) -> bool:
    return len(numbers) > 256 and numbers[0] == numbers[-1] and not (numbers != numbers[0]).any()


def references(name: str, table: Array | Columns) -> list[tuple[str, str]]:
    """The table's columns that point into other tables, with those tables' names."""
    return [pair for pair in rows.REFERENCES[name].items() if pair[0] in (table.dtype.names or ())]


def concat(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    sizes = {
        name: np.array([len(getattr(batch, name)) for batch in batches])
        for name in (*rows.REFERENCES, "strings")
    }
    tables: dict[str, Any] = {
        name: (Columns.join if name == "events" else rows.join)([getattr(b, name) for b in batches])
        for name in rows.REFERENCES
    }
    shift_references(tables, sizes)
    return Batch([text for batch in batches for text in batch.strings], **tables)


def shift_references(
    tables: dict[str, Any], sizes: dict[str, Array], string_starts: Array | None = None
) -> None:
    """Repoints, in place, new tables that were joined from parts of these sizes."""
    starts = {name: np.cumsum(size) - size for name, size in sizes.items()}
    if string_starts is not None:
        starts["strings"] = string_starts
    for name, table in tables.items():
        shifts: dict[str, Array] = {}
        for column, target in references(name, table):
            if starts[target].any():
                if target not in shifts:
                    shifts[target] = np.repeat(starts[target].astype(np.uint32), sizes[name])
                np.add(table[column], shifts[target], out=table[column])
