"""Drops repeated events, by remembering which indexes of each stream have been seen."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Sequence

import numpy as np

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventKind, positions_by_key


class SeenEvents:
    """The identities of the events and flows that have been seen, as ranges of indexes.

    A high-water mark would not do, because a replayed dead letter fills an old hole.

    The keys of `bounds` are a stream's id in hex, followed by "/flows" for the numbering of its
    flows. The values are the sorted bounds of half-open ranges: `[0, 50, 80, 90]` is 0 to 49 and
    80 to 89.
    """

    def __init__(self, bounds: dict[str, list[int]] | None = None) -> None:
        self.bounds = bounds or {}

    def admit(self, batch: Batch) -> Array:
        """Marks the batch's events as seen, and returns the positions of those that are new."""
        if not len(batch.events):
            return np.zeros(0, int)
        kinds = batch.events["kind"]
        indexes = batch.events["index"].view(np.int64)
        # Each stream has two series of indexes: an even one for events, and an odd one for flows.
        series = batch.stream_rows() * 2 + (kinds == EventKind.FLOW)
        series[kinds == EventKind.OPEN] = -1  # An open span is no event, and is never admitted.
        is_new = series >= 0

        # A run is a stretch of one series with consecutive indexes. It is looked up as a whole.
        breaks_run = (np.diff(series) != 0) | (np.diff(indexes) != 1)
        run_starts = np.flatnonzero(np.r_[True, breaks_run])
        run_sizes = np.diff(run_starts, append=len(indexes))
        has_events = is_new[run_starts]
        run_starts = run_starts[has_events]
        runs = zip(
            run_starts.tolist(),
            run_sizes[has_events].tolist(),
            series[run_starts].tolist(),
            indexes[run_starts].tolist(),
            strict=True,
        )

        stream_ids = batch.streams["id"].tolist()
        for start, size, series_number, first_index in runs:
            key = f"{stream_ids[series_number // 2]:016x}"
            if series_number % 2:
                key += "/flows"
            bounds = self.bounds.get(key)
            if bounds and bounds[-1] == first_index:  # As usual, it goes on where the last ended.
                bounds[-1] += size
                continue
            is_new[start : start + size] = False
            shift = start - first_index
            for low, high in self._add(key, first_index, first_index + size):
                is_new[low + shift : high + shift] = True
        return np.flatnonzero(is_new)

    def add(self, key: str, low: int, high: int) -> bool:
        """Marks a half-open range as seen, and returns whether all of it is new."""
        bounds = self.bounds.get(key)
        if bounds and bounds[-1] == low:
            bounds[-1] = high
            return True
        return sum(stop - start for start, stop in self._add(key, low, high)) == high - low

    def has(self, key: str, indexes: Array) -> Array:
        """Returns whether each of these indexes has been seen."""
        return np.asarray(np.searchsorted(self.bounds.get(key, []), indexes, "right") % 2 == 1)

    def absent(self, key: str, low: int, high: int) -> list[tuple[int, int]]:
        """Returns the parts of a half-open range that have not been seen."""
        bounds = self.bounds.get(key, [])
        left = bisect_left(bounds, low)
        edges = [low, *bounds[left : bisect_right(bounds, high)], high]
        # An even position in `bounds` is outside every range, and an odd one is inside one.
        gaps = ((edges[i], edges[i + 1]) for i in range(left % 2, len(edges) - 1, 2))
        return [(start, stop) for start, stop in gaps if start < stop]

    def streams(self) -> set[str]:
        """Returns the ids of the streams that events have been seen of."""
        return {key for key in self.bounds if "/" not in key}

    def end_index(self, stream: str) -> int:
        """Returns the index after the highest that has been seen of a stream, or 0."""
        bounds = self.bounds.get(stream)
        return bounds[-1] if bounds else 0

    def count(self, stream: str) -> int:
        """Returns how many events of a stream have been seen."""
        bounds = self.bounds.get(stream, [])
        return sum(bounds[1::2]) - sum(bounds[::2])

    def total(self) -> int:
        """Returns how many indexes have been seen, under all keys."""
        return sum(map(self.count, self.bounds))

    def ranges(self, key: str) -> list[tuple[int, int]]:
        """Returns the half-open ranges that have been seen, in order."""
        bounds = self.bounds.get(key, [])
        return list(zip(bounds[::2], bounds[1::2], strict=True))

    def count_among(self, other: "SeenEvents") -> int:
        """Returns how many of the other's indexes have been seen."""
        count = 0
        for key in self.bounds.keys() & other.bounds.keys():
            for low, high in other.ranges(key):
                count += high - low - sum(end - start for start, end in self.absent(key, low, high))
        return count

    def has_each(self, keys: Sequence[str], key_numbers: Array, indexes: Array) -> Array:
        """Returns whether each index has been seen, under the key that its number stands for."""
        bounds = [self.bounds.get(key) or [0, 0] for key in keys]
        is_seen = indexes >= np.array([each[0] for each in bounds]).take(key_numbers)
        is_seen &= indexes < np.array([each[-1] for each in bounds]).take(key_numbers)

        # Few keys have holes, and only those are searched.
        has_holes = np.array([len(each) > 2 for each in bounds], bool)
        unsure = np.flatnonzero(is_seen & has_holes.take(key_numbers))
        for number, positions in positions_by_key(key_numbers[unsure]).items():
            is_seen[unsure[positions]] = self.has(keys[number], indexes[unsure[positions]])
        return np.asarray(is_seen)

    def count_missing(self, stream: str, reported: int = 0) -> int:
        """Returns how many events are absent, below the stream's highest or its reported count."""
        return max(reported, self.end_index(stream)) - self.count(stream)

    def skip(self, stream: str, events: int) -> None:
        """Marks the first `events` events of a stream as seen."""
        if events:
            self._add(stream, 0, events)

    def keep_only(self, streams: Container[str]) -> None:
        """Forgets all streams but these."""
        self.bounds = {
            key: bounds for key, bounds in self.bounds.items() if key.partition("/")[0] in streams
        }

    def _add(self, key: str, low: int, high: int) -> list[tuple[int, int]]:
        """Adds a half-open range, and returns the parts of it that were absent."""
        gaps = self.absent(key, low, high)
        bounds = self.bounds.setdefault(key, [])
        left = bisect_left(bounds, low)
        right = bisect_right(bounds, high)
        new_bounds = []
        if left % 2 == 0:
            new_bounds.append(low)
        if right % 2 == 0:
            new_bounds.append(high)
        bounds[left:right] = new_bounds
        return gaps
