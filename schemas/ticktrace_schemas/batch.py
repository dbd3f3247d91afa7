"""A batch: events, with all the tables that they point into, so that it explains itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array


class Strings:
    """Builds a batch's string table. Number 0 is the empty string."""

    def __init__(self, table: Sequence[str] = ("",)) -> None:
        self._numbers = {text: number for number, text in enumerate(table)}

    def __call__(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def table(self) -> list[str]:
        return list(self._numbers)


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """`events` are RAW_EVENT rows on `raw`, and EVENT rows, which need no anchors, after it."""

    strings: list[str]
    streams: Array
    threads: Array
    events: Array
    anchors: Array = field(default_factory=lambda: np.zeros(0, rows.ANCHOR))

    @property
    def job(self) -> str:
        """After `convert`, a batch has one job."""
        return self.strings[int(self.streams["job"][0])]

    def stream_rows(self) -> Array:
        """For each event, its row in `streams`."""
        found: Array = self.threads["stream"].take(self.events["thread"])
        return found

    def size(self) -> int:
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
        tables: dict[str, Array] = {}
        for name in rows.REFERENCES:
            kept = events if name == "events" else np.flatnonzero(used[name])
            tables[name] = getattr(self, name).take(kept)
            for column, target in references(name, tables[name]):
                used[target][column] = True

        moved = {name: np.cumsum(mask, dtype=np.uint32) - 1 for name, mask in used.items()}
        strings, kept = Strings(), np.flatnonzero(used["strings"])
        moved["strings"][kept] = [strings(self.strings[number]) for number in kept.tolist()]
        for name, table in tables.items():
            for column, target in references(name, table):
                column[:] = moved[target].take(column)
        return Batch(strings.table(), **tables)

    def split(self, limit: int) -> Iterator["Batch"]:
        """Batches of at most `limit` bytes, which keep every event, in order, and every stream."""
        size = self.size()
        if size <= limit:
            yield self
            return
        idle = np.setdiff1d(np.arange(len(self.streams)), self.stream_rows())
        if len(self.events) + len(idle) <= 1:
            raise BadRecord(f"one event takes {size} bytes, and a record holds {limit}")
        parts, none = size * 11 // (limit * 10) + 1, np.zeros(0, int)
        for events in np.array_split(np.arange(len(self.events)), parts):
            if len(events):
                yield from self.select(events).split(limit)
        for streams in np.array_split(idle, parts):
            if len(streams):
                yield from self.select(none, streams).split(limit)


def references(name: str, table: Array) -> Iterator[tuple[Array, str]]:
    """Views of the columns that point into other tables, with those tables' names."""
    for column, target in rows.REFERENCES[name].items():
        if column in (table.dtype.names or ()):
            yield table[column], target


def concat(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    sizes = {
        name: np.array([len(getattr(batch, name)) for batch in batches])
        for name in (*rows.REFERENCES, "strings")
    }
    tables = {name: rows.join([getattr(b, name) for b in batches]) for name in rows.REFERENCES}
    shift_references(tables, sizes)
    return Batch([text for batch in batches for text in batch.strings], **tables)


def shift_references(
    tables: dict[str, Array], sizes: dict[str, Array], string_starts: Array | None = None
) -> None:
    """Repoints, in place, tables that were joined from parts of these sizes."""
    starts = {name: np.cumsum(size) - size for name, size in sizes.items()}
    if string_starts is not None:
        starts["strings"] = string_starts
    for name, table in tables.items():
        shifts: dict[str, Array] = {}
        for column, target in references(name, table):
            if target not in shifts:
                shifts[target] = np.repeat(starts[target].astype(np.uint32), sizes[name])
            column += shifts[target]
