"""Step summaries: one row for each step of a stream, with a list of its collectives.

`avro/summary.v1.avsc` says what each column means.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from ticktrace_schemas import resources, rows
from ticktrace_schemas.batch import distinct_strings
from ticktrace_schemas.columns import MAX_ROWS
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable

# The parts that add up to a step's duration. Each has the column `NAME_ns`.
STORED_PARTS = (
    *("data", "rollout", "forward", "backward", "optimizer", "graph", "gc", "other"),
    *("blocked", "worker_wait", "capture", "checkpoint", "evaluation", "compile"),
)
PASS_COUNTS = ("backward_passes", "forward_passes", "batches", "calls")
QUEUE_COUNTS = tuple(
    f"{queue}_queue_{count}"
    for queue in ("host", "device")
    for count in ("samples", "empty", "full")
)
STEP = rows.layout(
    u8="stream",
    i8="index first_index stop_index revision step start_ns span_ns duration_ns "
    + " ".join(f"{part}_ns" for part in (*STORED_PARTS, "overlapped", "loading"))
    + "".join(f" {name}" for name in resources.COLUMNS),
    u4=" ".join(("rank", "attempt", "host", "collectives", *PASS_COUNTS, *QUEUE_COUNTS, "losses")),
    u1="flags",
)
COLLECTIVE = rows.layout(
    i8="seq bytes offset_ns duration_ns blocking_ns paused_ns", u4="group", u2="traits", u1="pause"
)
_TEXT_COLUMNS = ("attempt", "host")


class StepFlag:
    """The bits of a row's `flags` column."""

    FIRST: Final = 1  # It is the first step of its stream.
    ON_DEVICE: Final = 2  # Some of its spans are timed on a device.


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """Rows of STEP, and their collectives in the same order. Texts are numbers into `strings`."""

    strings: list[str] = field(default_factory=lambda: [""])
    rows: SparseTable = field(default_factory=lambda: SparseTable(STEP))
    collectives: SparseTable = field(default_factory=lambda: SparseTable(COLLECTIVE))

    @classmethod
    def join(cls, parts: Sequence["Steps"]) -> "Steps":
        """Concatenates any number of them. Strings that they share appear repeatedly."""
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return filled[0] if filled else cls()
        strings: list[str] = []
        shifted = []
        for part in filled:
            shifted.append(part._renumbered([], np.arange(len(part.strings)) + len(strings)))
            strings += part.strings
        return cls(
            strings,
            SparseTable.join([part.rows for part in shifted]),
            SparseTable.join([part.collectives for part in shifted]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def size_bytes(self) -> int:
        """The bytes that it takes in memory, which is never much less than in a record."""
        text_bytes = len(" ".join(self.strings).encode())
        return self.rows.size_bytes() + self.collectives.size_bytes() + text_bytes

    def take(self, positions: Array) -> "Steps":
        """The rows at these positions, with their collectives."""
        entries = list_positions(self.rows["collectives"], positions)
        return Steps(self.strings, self.rows.take(positions), self.collectives.take(entries))

    def where(self, is_chosen: Array) -> "Steps":
        """The rows for which this mask is true."""
        return self if is_chosen.all() else self.take(np.flatnonzero(is_chosen))

    def with_used_strings(self) -> "Steps":
        """The same rows, with each string that they use once, and no others."""
        is_used = np.zeros(len(self.strings), bool)
        is_used[0] = True
        is_used[self.collectives["group"]] = True
        for name in _TEXT_COLUMNS:
            is_used[self.rows[name]] = True
        used = np.flatnonzero(is_used)
        numbers = np.zeros(len(self.strings), np.uint32)
        strings, numbers[used] = distinct_strings(self.strings, used)
        return self._renumbered(strings, numbers)

    def split(self, max_bytes: int) -> Iterator["Steps"]:
        """Yields the rows in parts that fit a record. One that is too large loses its list."""
        size = self.size_bytes()
        count = max(size * 11 // (max_bytes * 10), len(self.collectives) // MAX_ROWS) + 1
        if size <= max_bytes and max(len(self), len(self.collectives)) <= MAX_ROWS:
            yield self
        elif len(self) == 1:
            row = self.rows.replace(collectives=np.zeros(1))
            yield Steps(self.strings, row).with_used_strings()
        else:
            for positions in np.array_split(np.arange(len(self)), min(max(count, 2), len(self))):
                yield from self.take(positions).with_used_strings().split(max_bytes)

    def _renumbered(self, strings: list[str], numbers: Array) -> "Steps":
        present = (name for name in _TEXT_COLUMNS if name in self.rows.arrays)
        texts = {name: numbers.take(self.rows[name]) for name in present}
        groups = numbers.take(self.collectives["group"])
        return Steps(strings, self.rows.replace(**texts), self.collectives.replace(group=groups))


def list_positions(lengths: Array, chosen: Array) -> Array:
    """The positions of the items of the `chosen` lists, where lists of these lengths are joined."""
    if len(lengths) and lengths.min() == lengths.max():  # as in most jobs, and far quicker
        length = int(lengths[0])
        return np.asarray((chosen[:, None] * length + np.arange(length)).ravel())
    lengths = lengths.astype(np.int64)
    starts = (np.cumsum(lengths) - lengths).take(chosen)
    chosen_lengths = lengths.take(chosen)
    shifts = starts - (np.cumsum(chosen_lengths) - chosen_lengths)
    return np.asarray(np.repeat(shifts, chosen_lengths) + np.arange(chosen_lengths.sum()))
