"""Puts steps in order where their numbers begin again, as in each epoch or after a resume.

A *pass* is a stretch of rising step numbers. A step's *place* is its number plus its pass's offset,
so places only rise, and are the same on all ranks. Until numbers begin again, place and number are
the same. The rules work with places, and people are shown numbers.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Container
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ticktrace_schemas.rows import NO_STEP, Array, join

NEVER = (1 << 63) - 1  # the end of a step that is still open
_STEP = np.dtype([(name, "i8") for name in ("rank", "start", "end", "step", "place", "pass")])
_KEPT_STEPS = 64  # of each rank, to look its other events up in
_LOOK_BACK_STEPS = 8  # A device's span may begin this many steps after its own.
_LEAST_TOLERANCE_NS = 10**9
_UNKNOWN = -1  # a pass from before those that are known

_began = attrgetter("began_ns")
_first_place = attrgetter("first_place")


@dataclass(slots=True)
class Pass:
    """A stretch of rising step numbers."""

    ordinal: int  # from 1; a number that merely repeats does not raise it
    began_ns: int
    first_place: int
    offset: int
    highest_number: int = NO_STEP


@dataclass(slots=True)
class _Rank:
    at: int  # which pass it is in
    since_ns: int  # when it began that pass, or was first seen in it
    is_anchored: bool  # It was seen to begin that pass.


class StepOrder:
    """Takes each rank's steps in the order in which they happened, in any number of pieces."""

    def __init__(self, has_gaps: bool = False) -> None:
        """With `has_gaps`, steps may be left out between one pass and the next."""
        self._passes = [Pass(1, -NEVER, 0, 0)]
        self._stride = 2 if has_gaps else 1
        self._ranks: dict[int, _Rank] = {}
        self._steps = np.zeros(0, _STEP)  # by rank, and then by start
        self._highest_place = NO_STEP

    @property
    def begins_again(self) -> bool:
        return len(self._passes) > 1

    def add(self, spans: Array, seen_from_start: Container[int]) -> None:
        """Takes step spans. `seen_from_start` has the ranks whose passes can simply be counted."""
        if not len(spans):
            return
        known = self._steps.take(self._kept(_KEPT_STEPS if self.begins_again else 1))
        new = np.zeros(len(spans), _STEP)
        for column in ("rank", "start", "end", "step"):
            new[column] = spans[column]
        new["place"] = new["step"]
        steps = join([known, new])
        order = np.lexsort((steps["start"], steps["rank"]))
        steps = self._steps = steps.take(order)
        is_new = order >= len(known)
        is_first = np.diff(steps["rank"], prepend=-1) != 0
        for rank, end in steps[["rank", "end"]][is_first & is_new].tolist():
            self._ranks.setdefault(rank, _Rank(0, end, rank in seen_from_start))
        goes_back = _goes_back(steps) & is_new & ~is_first
        if self.begins_again or goes_back.any():
            self._assign_passes(is_new, is_first, goes_back, seen_from_start)
            self._assign_places(np.flatnonzero(is_new))
        self._highest_place = int(steps["place"].max(initial=self._highest_place))

    def is_undecided(self, ranks: Array, numbers: Array, starts_ns: Array) -> Array:
        """Whether each event may be of a step that begins a pass, and has not been added yet."""
        lasts = self._steps.take(self._kept(1))
        if not len(lasts):
            return np.zeros(len(ranks), bool)
        at = np.searchsorted(lasts["rank"], ranks).clip(max=len(lasts) - 1)
        is_after = (lasts["rank"][at] == ranks) & (starts_ns >= lasts["end"][at])
        return np.asarray(is_after & (numbers >= 0) & (numbers <= lasts["step"][at]))

    def places(self, ranks: Array, numbers: Array, starts_ns: Array) -> Array:
        """The place of each event's step: the last of its number that had begun on its rank."""
        steps = self._steps
        if not self.begins_again or not len(ranks):
            return numbers
        order = np.lexsort((np.r_[steps["start"], starts_ns], np.r_[steps["rank"], ranks]))
        before = np.empty(len(order), np.int64)
        before[order] = np.cumsum(order < len(steps)) - 1
        before = before[len(steps) :]
        # One that matches no step is of an unfinished step, or older than the steps that are kept.
        near = steps.take(before.clip(min=0))
        is_next = (near["rank"] == ranks) & (near["start"] <= starts_ns) & (near["step"] < numbers)
        ahead = np.where(near["place"] >= 0, near["place"] - near["step"] + numbers, NO_STEP)
        found = np.where(is_next, ahead, NO_STEP)
        is_old = (near["rank"] != ranks) | (near["start"] > starts_ns)
        is_first_pass = is_old & (starts_ns < self._passes[1].began_ns)
        found[is_first_pass] = numbers[is_first_pass]
        is_begun = is_next & (starts_ns >= near["end"])  # in a step after all that are known
        for lag in reversed(range(_LOOK_BACK_STEPS)):
            at = (before - lag).clip(min=0)
            is_same = ~is_old & (steps["rank"][at] == ranks) & (steps["step"][at] == numbers)
            found[is_same & ~is_begun] = steps["place"][at[is_same & ~is_begun]]
        return np.where(numbers >= 0, found, NO_STEP)

    def current_place(self, rank: int, number: int, since_ns: int) -> int:
        """The place of the step that a rank has been in since then. None, in an earlier pass."""
        state = self._ranks.get(rank)
        if not state or state.at <= 0 or number < 0:
            return number
        if state.is_anchored and since_ns < state.since_ns:
            return NO_STEP
        return number + self._passes[state.at].offset

    def pass_of(self, place: int) -> Pass:
        return self._passes[self._index_of(place)]

    def after(self, place: int) -> Pass | None:
        """The next pass with a higher ordinal than this place's."""
        at = bisect_right(self._passes, self.pass_of(place).ordinal, key=attrgetter("ordinal"))
        return self._passes[at] if at < len(self._passes) else None

    def beginning(self, place: int) -> Pass:
        """The first pass with the ordinal of this place's."""
        ordinal = self.pass_of(place).ordinal
        return self._passes[bisect_left(self._passes, ordinal, key=attrgetter("ordinal"))]

    def number(self, place: int) -> int:
        """The number that the job gave to the step in this place."""
        return place - self.pass_of(place).offset

    def numbers(self, places: Array) -> Array:
        if not self.begins_again:
            return places
        return np.array([self.number(place) for place in places.tolist()], np.int64)

    def _index_of(self, place: int) -> int:
        return max(bisect_right(self._passes, place, key=_first_place) - 1, 0)

    def _index_at(self, time_ns: int) -> int:
        return max(bisect_right(self._passes, time_ns, key=_began) - 1, 0)

    def _kept(self, count: int) -> Array:
        """The positions of each rank's last steps."""
        ranks = self._steps["rank"]
        return np.flatnonzero(
            np.searchsorted(ranks, ranks, "right") - np.arange(len(ranks)) <= count
        )

    def _assign_passes(
        self, is_new: Array, is_first: Array, goes_back: Array, seen_from_start: Container[int]
    ) -> None:
        """Goes through all ranks' new stretches of rising numbers, in the order of their starts."""
        steps = self._steps
        edges = np.flatnonzero(is_first | goes_back | (is_new != np.roll(is_new, 1)))
        stretches = [
            (int(steps["start"][first]), first, stop)
            for first, stop in zip(edges.tolist(), [*edges[1:].tolist(), len(steps)], strict=True)
            if is_new[first]
        ]
        can_count = all(rank in seen_from_start for rank in self._ranks)
        for start_ns, first, stop in sorted(stretches):
            state = self._ranks[int(steps["rank"][first])]
            if goes_back[first]:
                at = state.at + 1 if can_count else self._match(state, start_ns)
                if at == len(self._passes):
                    self._open(steps[first - 1], steps[first])
                state.at, state.since_ns, state.is_anchored = at, start_ns, True
            elif not state.is_anchored:
                state.at = self._index_at(state.since_ns)
            is_late = not goes_back[first] and state.is_anchored and start_ns < state.since_ns
            at = min(self._index_at(start_ns), state.at) if is_late else state.at
            steps["pass"][first:stop] = at
            if at != _UNKNOWN:
                own = self._passes[at]
                own.highest_number = max(own.highest_number, int(steps["step"][stop - 1]))

    def _match(self, state: _Rank, start_ns: int) -> int:
        """Where ranks were first seen in different passes, only the time says which one begins."""
        after = bisect_left(self._passes, start_ns, key=_began)
        near = [at for at in (after - 1, after) if max(state.at, 0) < at < len(self._passes)]
        tolerance_ns = max((start_ns - state.since_ns) // 2, _LEAST_TOLERANCE_NS)
        if near:
            nearest = min(near, key=lambda at: abs(self._passes[at].began_ns - start_ns))
            if abs(self._passes[nearest].began_ns - start_ns) <= tolerance_ns:
                return nearest
        return len(self._passes) if after == len(self._passes) else _UNKNOWN

    def _open(self, before: np.void, step: np.void) -> None:
        last = self._passes[-1]
        highest = max(self._highest_place, last.highest_number + last.offset, last.first_place)
        place = highest + self._stride
        ordinal = last.ordinal + int(step["step"] < before["step"])
        began_ns = max(int(step["start"]), last.began_ns)
        self._passes.append(Pass(ordinal, began_ns, place, place - int(step["step"])))

    def _assign_places(self, new: Array) -> None:
        steps = self._steps
        places = []
        for rank, end_ns, number, at in steps[["rank", "end", "step", "pass"]][new].tolist():
            place = self._place_in(at, number)
            if place == NO_STEP and at != _UNKNOWN:
                # Its numbers go on, while another rank's began again and have caught up with them.
                later = self._index_at(end_ns)
                if later > at and number <= self._passes[later].highest_number:
                    place = self._place_in(later, number)
                    self._ranks[rank].at = max(later, self._ranks[rank].at)
            places.append(place)
        steps["place"][new] = places

    def _place_in(self, at: int, number: int) -> int:
        """NO_STEP for a number that lies outside the pass."""
        if at == _UNKNOWN:
            return NO_STEP
        place = number + self._passes[at].offset
        stop = self._passes[at + 1].first_place if at + 1 < len(self._passes) else NEVER
        return place if self._passes[at].first_place <= place < stop else NO_STEP


def _goes_back(steps: Array) -> Array:
    """Whether each step begins a pass. Spans of one number that overlap are one step."""
    before = np.roll(steps, 1)
    is_repeat = (steps["step"] == before["step"]) & (steps["start"] >= before["end"])
    is_again = (steps["step"] < before["step"]) | is_repeat
    return np.asarray(is_again & (steps["start"] > before["start"]))
