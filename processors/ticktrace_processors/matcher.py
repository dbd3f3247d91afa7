"""The pairing rule, on one partition's halves. Time here is the log's, in milliseconds."""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ticktrace_processors.halves import HALF, NOT_FOUND, HalfTable, in_order, is_same_half, pick
from ticktrace_schemas.rows import Array, concat_rows

# As values of a probe, these sort it after the halves that are like it in the columns before.
_AFTER_ANY_OFFSET = (1 << 64) - 1
_AFTER_RELAYS = 2


class Pairs(NamedTuple):
    """Rows of HALF: some ends, and the start of each."""

    starts: Array
    ends: Array


class _Grace(NamedTuple):
    """Ends that have a start, and when they get their verdict."""

    due_ms: int
    ends: Array


class Matcher:
    """Pairs ends with starts, which are rows of HALF.

    An end gets its verdict one grace period after both it and a start of its key are here. Halves
    that are released without a partner are counted in `unpaired`, under "start" or "end".
    """

    def __init__(self, grace_ms: int, unpaired: Counter[str]) -> None:
        self._grace_ms = grace_ms
        self._unpaired = unpaired
        self._starts = HalfTable()
        self._waiting_ends = HalfTable()  # Those that have no start. A settled one has moved on.
        self._graces: deque[_Grace] = deque()  # the earliest first

    def next_due_ms(self) -> int | None:
        """Returns when the next verdict is due, or None if no end is in its grace period."""
        return self._graces[0].due_ms if self._graces else None

    def add(self, starts: Array, ends: Array, now_ms: int) -> None:
        """Holds halves until they are released, and begins the grace of ends that can now pair."""
        ready = []
        if len(starts):
            self._add_starts(in_order(starts))
            ready.append(self._stop_waiting_for(starts))
        if len(ends):
            ends = in_order(ends)  # They are then found more quickly.
            has_start = self._best_starts(ends) != NOT_FOUND
            self._waiting_ends.add(pick(ends, ~has_start))
            ready.append(pick(ends, has_start))
        if any(map(len, ready)):
            self._graces.append(_Grace(now_ms + self._grace_ms, concat_rows(ready)))

    def advance(self, now_ms: int) -> Pairs | None:
        """Gives a verdict to each end whose grace period is over."""
        due = []
        while self._graces and self._graces[0].due_ms <= now_ms:
            due.append(self._graces.popleft().ends)
        return self._decide(concat_rows(due)) if due else None

    def skip_grace(self, is_wanted: Callable[[Array], Array]) -> Pairs | None:
        """Gives a verdict at once to those in their grace period that a function's mask selects."""
        if not self._graces:
            return None
        ends = concat_rows([grace.ends for grace in self._graces])
        is_chosen = is_wanted(ends)
        if not is_chosen.any():
            return None
        graces = self._graces
        masks = np.split(is_chosen, np.cumsum([len(grace.ends) for grace in graces]))
        self._graces = deque(
            _Grace(grace.due_ms, pick(grace.ends, ~mask))
            for grace, mask in zip(graces, masks, strict=False)
            if not mask.all()
        )
        return self._decide(pick(ends, is_chosen))

    def release(self, offset: int) -> Pairs | None:
        """Lets go of the halves below an offset, after a verdict for each end that needs one."""

        def is_affected(ends: Array) -> Array:
            start_offsets = self._starts.rows["offset"][self._best_starts(ends)]
            return np.asarray((ends["offset"] < offset) | (start_offsets < offset))

        pairs = self.skip_grace(is_affected)
        for side, table in (("start", self._starts), ("end", self._waiting_ends)):
            released = table.remove(table.rows["offset"] < offset)
            # What became of a half that is read again is not known: its partner may be gone.
            is_unpaired = ~(released["is_settled"] | released["is_repeat"])
            self._unpaired[side] += int(is_unpaired.sum())
        return pairs

    def _add_starts(self, starts: Array) -> None:
        """Adds sorted starts. Where one was delivered before, the new copy takes its place."""
        starts = pick(starts, np.append(~is_same_half(starts[:-1], starts[1:]), True))
        held = self._starts.rows
        positions = self._starts.last_before(starts)  # An earlier copy has a lower offset.
        is_copy = positions != NOT_FOUND
        if is_copy.any():
            is_copy &= is_same_half(pick(held, positions), starts)
            for column in ("offset", "place", "is_repeat"):
                held[column][positions[is_copy]] = starts[column][is_copy]
            starts = pick(starts, ~is_copy)
        self._starts.add(starts)

    def _stop_waiting_for(self, starts: Array) -> Array:
        """Returns the waiting ends that can pair, now that these starts have been added."""
        waiting = self._waiting_ends.rows
        if not len(waiting):
            return np.zeros(0, HALF)
        positions = self._waiting_ends.with_keys_of(starts)
        positions = positions[~waiting["is_settled"][positions]]
        ends = pick(waiting, positions)
        has_start = self._best_starts(ends) != NOT_FOUND
        waiting["is_settled"][positions[has_start]] = True
        return pick(ends, has_start)

    def _decide(self, ends: Array) -> Pairs:
        """Pairs ends that are in their grace period, each with its best start."""
        positions = self._best_starts(ends)
        self._starts.rows["is_settled"][positions] = True
        return Pairs(pick(self._starts.rows, positions), ends)

    def _best_starts(self, ends: Array) -> Array:
        """Finds the latest start at or before each end; failing that, the earliest after it.

        A relay's end never pairs with the same relay's start.
        """
        is_relay = ends["is_relay"] > 0
        probes = concat_rows([ends])  # a copy
        probes["offset"] = _AFTER_ANY_OFFSET
        # An ordinary end comes after every start of the same nanosecond.
        probes["is_relay"][~is_relay] = _AFTER_RELAYS
        positions = self._starts.last_before(probes)
        is_early = positions == NOT_FOUND
        if is_early.any():
            probes["index"] += is_relay  # past its own start
            positions[is_early] = self._starts.first_after(pick(probes, is_early))
        return positions
