"""Which identities have been seen, as ranges of indexes: what drops repeats."""

from bisect import bisect_left, bisect_right
from collections.abc import Container

import numpy as np

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, Kind


class Seen:
    """A high-water mark would not do: a replayed dead letter fills an old hole.

    Keys are a stream's id in hex, followed by "/flows" for the numbering of its flows. Values are
    the sorted bounds of half-open ranges: `[0, 50, 80, 90]` is 0 to 49 and 80 to 89.
    """

    def __init__(self, bounds: dict[str, list[int]] | None = None) -> None:
        self.bounds = bounds or {}

    def admit(self, batch: Batch) -> Array:
        """Marks the batch's events as seen, and gives the positions of those that are new."""
        kinds, index = batch.events["kind"], batch.events["index"].view(np.int64)
        series = batch.stream_rows() * 2 + (kinds == Kind.FLOW)
        series[kinds == Kind.OPEN] = -1
        if not len(index):
            return np.zeros(0, int)
        starts = np.flatnonzero(np.r_[True, (np.diff(series) != 0) | (np.diff(index) != 1)])
        new, sizes = series >= 0, np.diff(starts, append=len(index))
        starts, sizes, ids = starts[new[starts]], sizes[new[starts]], batch.streams["id"].tolist()
        runs = (column.tolist() for column in (starts, sizes, series[starts], index[starts]))
        for at, size, number, first in zip(*runs, strict=True):
            key = f"{ids[number >> 1]:016x}/flows" if number & 1 else f"{ids[number >> 1]:016x}"
            if (bounds := self.bounds.get(key)) and bounds[-1] == first:
                bounds[-1] += size
                continue
            new[at : at + size] = False
            for low, high in self._add(key, first, first + size):
                new[at + low - first : at + high - first] = True
        return np.flatnonzero(new)

    def streams(self) -> set[str]:
        return {key for key in self.bounds if "/" not in key}

    def end(self, stream: str) -> int:
        """The index after the stream's highest."""
        return (self.bounds.get(stream) or [0])[-1]

    def count(self, stream: str) -> int:
        bounds = self.bounds.get(stream, [])
        return sum(bounds[1::2]) - sum(bounds[::2])

    def missing(self, stream: str, reported: int = 0) -> int:
        """How many events are absent, below the stream's highest or the count that it reported."""
        return max(reported, self.end(stream)) - self.count(stream)

    def skip(self, stream: str, events: int) -> None:
        """Takes the stream's first so many events for seen."""
        self._add(stream, 0, events)

    def keep(self, streams: Container[str]) -> None:
        self.bounds = {k: v for k, v in self.bounds.items() if k.partition("/")[0] in streams}

    def _add(self, key: str, low: int, high: int) -> list[tuple[int, int]]:
        """Adds a range, and gives the parts of it that were absent."""
        bounds = self.bounds.setdefault(key, [])
        left, right = bisect_left(bounds, low), bisect_right(bounds, high)
        # An even position is outside every range.
        edges = [low, *bounds[left:right], high]
        gaps = [(edges[i], edges[i + 1]) for i in range(left % 2, len(edges) - 1, 2)]
        bounds[left:right] = [low][: 1 - left % 2] + [high][: 1 - right % 2]
        return gaps
