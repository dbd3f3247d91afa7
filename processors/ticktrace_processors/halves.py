"""The halves of flows as compact rows, and a table in which they are found by key and time."""

from itertools import pairwise

import numpy as np

from ticktrace_processors import routing
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventFlag

# The columns are big-endian and unsigned, so rows that are sorted as plain bytes are sorted by each
# column in turn. Up to `index` that is a total order, so the order of arrival never decides.
HALF = np.dtype(
    [
        ("key", ">u8"),  # These two are a digest of job, attempt, scope, category, name and key.
        ("key_rest", ">u8"),
        ("time", ">u8"),  # nanoseconds from the earliest time that there is
        # A relay is an end and a start at the same instant, with consecutive indexes.
        ("is_relay", "u1"),
        ("stream", ">u8"),
        ("index", ">u8"),
        ("offset", ">u8"),  # of the record that brought it
        ("place", ">u4"),  # where the rest of it is kept: see `held.HeldRecord`
        ("is_repeat", "?"),  # An earlier worker has had it too.
        ("is_settled", "?"),  # a start that has been used, or an end that no longer waits
    ]
)
NOT_FOUND = -1  # as a position
_AS_BYTES = np.dtype(f"S{HALF.itemsize}")
_SIGN_BIT = np.uint64(1 << 63)
_RUN_RATIO = 8  # A run is merged with the one before, unless that is so many times as long.


def halves_in(batch: Batch, offset: int, is_repeat: bool) -> Array:
    """Returns a row of HALF for each event of a record. Its `place` is the event's position."""
    events = batch.events
    keys = routing.flow_keys(batch)
    halves = np.zeros(len(events), HALF)
    # Python's hash of a string is 64 bits of SipHash. Only equal keys give the same two strings.
    for column, separator in (("key", "\0"), ("key_rest", "\1")):
        halves[column] = np.fromiter(map(hash, map(separator.join, keys)), np.int64, len(keys))
    halves["time"] = events["start_ns"].view(np.uint64) ^ _SIGN_BIT
    halves["is_relay"] = (events["flags"] & EventFlag.RELAY) > 0
    halves["stream"] = batch.per_event(batch.streams["id"])
    halves["index"] = events["index"]
    halves["offset"] = offset
    halves["place"] = np.arange(len(events))
    halves["is_repeat"] = is_repeat
    return halves


def start_ns(halves: Array) -> Array:
    """Returns the time of each half, in Unix nanoseconds."""
    return np.asarray(halves["time"] ^ _SIGN_BIT).view(np.int64)


def pick(halves: Array, which: Array) -> Array:
    """Returns a copy of `halves[which]`. NumPy copies plain bytes far faster than it does rows."""
    return halves.view(_AS_BYTES)[which].view(HALF)


def in_order(halves: Array) -> Array:
    """Returns a sorted copy."""
    return np.sort(halves.view(_AS_BYTES)).view(HALF)


def is_same_half(first: Array, second: Array) -> Array:
    """Returns for each pair of rows whether they are copies of one half."""
    is_same = _has_same_key(first, second)
    for column in ("time", "is_relay", "stream", "index"):
        is_same &= first[column] == second[column]
    return is_same


def _has_same_key(first: Array, second: Array) -> Array:
    return np.asarray((first["key"] == second["key"]) & (first["key_rest"] == second["key_rest"]))


class HalfTable:
    """Halves in a few sorted runs, each much shorter than the one before.

    So adding some moves few others, and a search is one bisection in each run. A position holds
    until the next `add` or `remove`.
    """

    def __init__(self) -> None:
        self._rows = np.zeros(0, HALF)  # with room to grow
        self._keys = np.zeros(0, np.uint64)  # the column `key`, which is quicker to search alone
        self._bounds = [0]  # where each run begins, and where the last one ends

    @property
    def rows(self) -> Array:
        """All the halves. Their columns after `index` may be changed in place."""
        return self._rows[: self._bounds[-1]]

    def add(self, halves: Array) -> None:
        """Adds rows of HALF."""
        if not len(halves):
            return
        bounds = self._bounds
        size = bounds[-1]
        new_size = size + len(halves)
        if new_size > len(self._rows):
            self._make_room(2 * new_size)
        self._rows.view(_AS_BYTES)[size:new_size] = halves.view(_AS_BYTES)
        while len(bounds) > 1 and bounds[-1] - bounds[-2] < _RUN_RATIO * (new_size - bounds[-1]):
            bounds.pop()
        run = slice(bounds[-1], new_size)
        self._rows[run].view(_AS_BYTES).sort(kind="stable")  # This kind merges what is sorted.
        self._keys[run] = self._rows["key"][run]
        bounds.append(new_size)

    def remove(self, is_removed: Array) -> Array:
        """Takes out the rows that a mask selects, and returns them."""
        removed = pick(self.rows, is_removed)
        if len(removed):
            self._rows = pick(self.rows, ~is_removed)
            self._rows.view(_AS_BYTES).sort(kind="stable")
            self._keys = self._rows["key"].astype(np.uint64)
            self._bounds = [0, len(self._rows)] if len(self._rows) else [0]
        return removed

    def last_before(self, probes: Array) -> Array:
        """Returns the position of the last half of each probe's key that sorts before the probe."""
        return self._nearest(probes, is_before=True)

    def first_after(self, probes: Array) -> Array:
        """Returns the position of the first half of each probe's key that sorts after the probe."""
        return self._nearest(probes, is_before=False)

    def with_keys_of(self, halves: Array) -> Array:
        """Returns the positions of all that have the same column `key` as one of these halves."""
        found = [np.zeros(0, int)]
        keys = np.unique(halves["key"].astype(np.uint64))
        for first, stop in pairwise(self._bounds):
            lows = self._keys[first:stop].searchsorted(keys, "left")
            counts = self._keys[first:stop].searchsorted(keys, "right") - lows
            earlier_counts = np.cumsum(counts) - counts
            found.append(np.repeat(first + lows - earlier_counts, counts) + np.arange(counts.sum()))
        return np.concatenate(found)

    def _nearest(self, probes: Array, is_before: bool) -> Array:
        nearest = np.full(len(probes), NOT_FOUND)
        keys = probes["key"].astype(np.uint64)
        rows = self._rows.view(_AS_BYTES)
        is_nearer = np.greater if is_before else np.less
        for first, stop in pairwise(self._bounds):
            run_keys = self._keys[first:stop]
            asked = np.flatnonzero(run_keys.take(run_keys.searchsorted(keys), mode="clip") == keys)
            if not len(asked):
                continue
            asking = pick(probes, asked)
            positions = first + rows[first:stop].searchsorted(asking.view(_AS_BYTES))
            if is_before:
                positions -= 1
            candidates = rows.take(positions, mode="clip")
            is_better = (first <= positions) & (positions < stop)
            is_better &= _has_same_key(candidates.view(HALF), asking)
            so_far = nearest[asked]
            is_better &= (so_far == NOT_FOUND) | is_nearer(candidates, rows[so_far])
            nearest[asked[is_better]] = positions[is_better]
        return nearest

    def _make_room(self, capacity: int) -> None:
        """Moves to larger arrays. What is not yet written of them takes no memory."""
        size = self._bounds[-1]
        rows = np.empty(capacity, _AS_BYTES)
        keys = np.empty(capacity, np.uint64)
        rows[:size] = self.rows.view(_AS_BYTES)
        keys[:size] = self._keys[:size]
        self._rows = rows.view(HALF)
        self._keys = keys
