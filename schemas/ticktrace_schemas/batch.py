"""A batch: events, with all the tables that they point into, so that it is self-contained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array

_T = TypeVar("_T")
_TOO_LARGE_PLACEHOLDER = '{"args":"<too large>"}'
_SHORT_COLUMN_ROWS = 256  # Up to here, testing a column for being constant saves no time.


class StringTable:
    """Builds a batch's string table. Number 0 is the empty string."""

    def __init__(self, table: Sequence[str] = ("",)) -> None:
        self._numbers = dict(zip(table, count()))

    def __call__(self, text: str) -> int:
        """Returns the number of a string, and adds the string if it is new."""
        return self._numbers.setdefault(text, len(self._numbers))

    def table(self) -> list[str]:
        """Returns the strings so far, in the order of their numbers."""
        return list(self._numbers)


def distinct_strings(strings: Sequence[str], numbers: Array) -> tuple[list[str], Array]:
    """Returns a table without duplicates of the strings with these numbers, and each new number."""
    return _without_duplicates(list(map(strings.__getitem__, numbers.tolist())))


def _without_duplicates(texts: list[str]) -> tuple[list[str], Array]:
    first_positions: dict[str, int] = {}
    firsts = np.fromiter(map(first_positions.setdefault, texts, count()), int, len(texts))
    if len(first_positions) == len(texts):
        return texts, firsts
    is_first = firsts == np.arange(len(texts))
    return list(first_positions), (is_first.cumsum() - 1)[firsts]


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Events, and the strings, streams, threads and clock anchors that they refer to by number.

    On `raw` the events have the layout RAW_EVENT. Later they have EVENT, and need no anchors.
    """

    strings: list[str]
    streams: Array
    threads: Array
    events: Columns
    anchors: Array = field(default_factory=lambda: np.zeros(0, rows.ANCHOR))

    @property
    def job(self) -> str:
        """The job of the first stream. After `convert`, a batch has no other."""
        return self.strings[int(self.streams["job"][0])]

    def texts(self, numbers: Array) -> list[str]:
        """Returns the strings that have these numbers."""
        if _is_long_and_constant(numbers):
            return [self.strings[numbers[0]]] * len(numbers)
        return list(map(self.strings.__getitem__, numbers.tolist()))

    def stream_rows(self) -> Array:
        """Returns, for each event, its row in `streams`."""
        return self.per_event(np.arange(len(self.streams)))

    def per_event(self, by_stream: Array) -> Array:
        """Takes a value for each row of `streams`, and returns for each event its stream's."""
        return look_up(by_stream[self.threads["stream"]], self.events["thread"])

    def size_bytes(self) -> int:
        """Returns the bytes that it takes in memory, which is never much less than in a record."""
        table_bytes: int = sum(getattr(self, name).nbytes for name in rows.REFERENCES)
        return table_bytes + len(" ".join(self.strings).encode())

    def select(self, events: Array, streams: Array | None = None) -> "Batch":
        """Returns a copy with the events at these positions, and only the rows that they point to.

        The rows of the stream table in `streams` are kept as well, even if they have no event.
        """
        is_used = {
            name: np.zeros(len(getattr(self, name)), bool)
            for name in ("threads", "streams", "anchors", "strings")
        }
        is_used["strings"][0] = True
        if streams is not None:
            is_used["streams"][streams] = True

        # A table comes before those that it points into, so one pass finds all that is used.
        tables: dict[str, Any] = {}
        for name in rows.REFERENCES:
            kept_rows = events if name == "events" else np.flatnonzero(is_used[name])
            table = getattr(self, name).take(kept_rows)
            tables[name] = table
            for column, target in references(name, table):
                mark_used(is_used[target], table[column])

        new_numbers = {name: np.cumsum(mask, dtype=np.uint32) - 1 for name, mask in is_used.items()}
        kept_strings = np.flatnonzero(is_used["strings"])
        strings, string_numbers = distinct_strings(self.strings, kept_strings)
        new_numbers["strings"][kept_strings] = string_numbers
        for name, table in tables.items():
            renumbered = {
                column: look_up(new_numbers[target], table[column])
                for column, target in references(name, table)
            }
            tables[name] = _with_columns(table, renumbered)
        return Batch(strings, **tables)

    def with_distinct_strings(self) -> "Batch":
        """Returns the batch without the duplicate strings that joining batches leaves."""
        strings, new_numbers = _without_duplicates(self.strings)
        if len(strings) == len(self.strings):
            return self
        tables = {name: getattr(self, name) for name in rows.REFERENCES}
        for name, table in tables.items():
            renumbered = {
                column: look_up(new_numbers, table[column])
                for column, target in references(name, table)
                if target == "strings"
            }
            tables[name] = _with_columns(table, renumbered)
        return Batch(strings, **tables)

    def split(self, max_bytes: int) -> Iterator["Batch"]:
        """Yields batches of at most `max_bytes`, or of one event. They keep every event, in order.

        A stream's report goes with its last event, so it never counts events that are yet to come.
        So do all its open spans, if they fit: with only some, it would seem to stand elsewhere.
        """
        size = self.size_bytes()
        if size <= max_bytes:
            yield self
            return
        positions = np.arange(len(self.events))
        last_event_by_stream = np.full(len(self.streams), -1)
        np.maximum.at(last_event_by_stream, self.stream_rows(), positions)
        idle_streams = np.flatnonzero(last_event_by_stream < 0)
        if len(positions) + len(idle_streams) <= 1:
            yield self.select(positions, idle_streams)
            return

        # With a tenth to spare, few parts have to be split again.
        part_count = size * 11 // (max_bytes * 10) + 1
        for events in np.split(positions, self._cuts(min(part_count, len(positions) + 1))):
            if len(events):
                streams = self.streams.copy()
                streams["state"][last_event_by_stream > events[-1]] = rows.StreamState.UNREPORTED
                yield from replace(self, streams=streams).select(events).split(max_bytes)
        no_events = np.zeros(0, int)
        for stream_rows in np.array_split(idle_streams, min(part_count, len(idle_streams) + 1)):
            if len(stream_rows):
                yield from self.select(no_events, stream_rows).split(max_bytes)

    def _cuts(self, part_count: int) -> Array:
        """Where to divide the events into about so many parts, outside a stream's open spans."""
        even = np.arange(1, part_count) * len(self.events) // part_count
        is_open = self.events["kind"] == rows.EventKind.OPEN
        is_inside = is_open[1:] & is_open[:-1] & (np.diff(self.stream_rows()) == 0)
        allowed = np.flatnonzero(~is_inside) + 1
        if not len(allowed):
            return even
        return np.unique(allowed[np.searchsorted(allowed, even).clip(max=len(allowed) - 1)])

    def shortened(self, max_bytes: int) -> "Batch":
        """Returns the batch with its longest strings replaced by a placeholder, so that it fits.

        This is for an event that is too large by itself, which no producer of ours makes.
        """
        batch = self
        while batch.size_bytes() > max_bytes:
            strings = list(batch.strings)
            longest = max(strings, key=len)
            strings[strings.index(longest)] = _TOO_LARGE_PLACEHOLDER
            batch = replace(batch, strings=strings)
        return batch


def _with_columns(table: Any, columns: dict[str, Array]) -> Any:
    """Returns a copy of a table of either kind, with these columns replaced."""
    if isinstance(table, Columns):
        return table.replace(**columns)
    copy = rows.concat_rows([table])  # This is quicker than `table.copy()`.
    for column, values in columns.items():
        copy[column] = values
    return copy


def in_chunks(
    items: Sequence[_T], size: Callable[[_T], int], max_size: int
) -> Iterator[Sequence[_T]]:
    """Yields runs of items whose sizes add up to `max_size` or less. A larger item comes alone."""
    start = 0
    total = 0
    for position, item_size in enumerate(map(size, items)):
        if total + item_size > max_size and position > start:
            yield items[start:position]
            start = position
            total = 0
        total += item_size
    if items:
        yield items[start:]


def mark_used(is_used: Array, numbers: Array) -> None:
    """Sets `is_used[numbers]`, more quickly where the numbers are all the same."""
    if _is_long_and_constant(numbers):
        is_used[numbers[:1]] = True
    else:
        is_used[numbers.astype(np.intp)] = True


def look_up(table: Array, numbers: Array) -> Array:
    """Returns `table[numbers]`, more quickly where they are all the same, as in most columns."""
    if _is_long_and_constant(numbers):
        return np.full(len(numbers), table[numbers[0]])
    return table.take(numbers)


def _is_long_and_constant(numbers: Array) -> bool:
    if len(numbers) <= _SHORT_COLUMN_ROWS or numbers[0] != numbers[-1]:
        return False
    return not (numbers != numbers[0]).any()


def references(name: str, table: Array | Columns) -> list[tuple[str, str]]:
    """Returns each column of a table that points into another table, with that table's name."""
    columns = table.dtype.names or ()
    targets = rows.REFERENCES[name]
    return [(column, target) for column, target in targets.items() if column in columns]


def concat(batches: Sequence[Batch]) -> Batch:
    """Joins batches into one, in order. Strings and streams that they share appear repeatedly."""
    if len(batches) == 1:
        return batches[0]
    sizes = {
        name: np.array([len(getattr(batch, name)) for batch in batches])
        for name in (*rows.REFERENCES, "strings")
    }
    tables: dict[str, Any] = {}
    for name in rows.REFERENCES:
        parts = [getattr(batch, name) for batch in batches]
        tables[name] = Columns.join(parts) if name == "events" else rows.concat_rows(parts)
    shift_references(tables, sizes)
    strings = [text for batch in batches for text in batch.strings]
    return Batch(strings, **tables)


def shift_references(
    tables: dict[str, Any], sizes: dict[str, Array], string_starts: Array | None = None
) -> None:
    """Corrects, in place, the references in tables that were just joined from parts of these sizes.

    Where parts share a string table, `string_starts` gives the first string of each part.
    String 0, which stands for none, stays 0.
    """
    starts = {name: np.cumsum(size) - size for name, size in sizes.items()}
    if string_starts is not None:
        starts["strings"] = string_starts
    for name, table in tables.items():
        shifts: dict[str, Array] = {}
        for column, target in references(name, table):
            if not starts[target].any():
                continue
            if target not in shifts:
                shifts[target] = np.repeat(starts[target].astype(np.uint32), sizes[name])
            shift = shifts[target] * (table[column] > 0) if target == "strings" else shifts[target]
            np.add(table[column], shift, out=table[column])
