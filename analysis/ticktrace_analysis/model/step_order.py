"""Puts steps in order where their numbers begin again, as in each epoch or after a resume.

A *pass* is a stretch of rising step numbers. A step's *place* is its number plus its pass's offset,
so places only rise, and are the same on all ranks. Until numbers begin again, place and number are
the same. The rules work with places, and people are shown numbers. For two epochs of three steps:

    number  0 1 2 0 1 2
    pass    1 1 1 2 2 2
    place   0 1 2 3 4 5
"""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Mapping
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, run_starts
from ticktrace_schemas.rows import NO_STEP, Array, concat_rows

NEVER = INT64_MAX  # the end of a step that is still open

_GIVEN = ("rank", "start", "end", "step")
_STEP = np.dtype([(name, "i8") for name in (*_GIVEN, "place", "pass")])
_KEPT_STEPS = 64  # of each rank, to look its other events up in
_LOOK_BACK_STEPS = 8  # A device's span may begin this many steps after its own.
_MIN_TOLERANCE_NS = 10**9
_UNKNOWN_PASS = -1  # one from before those that are known

_by_began_ns = attrgetter("began_ns")
_by_first_place = attrgetter("first_place")
_by_ordinal = attrgetter("ordinal")


@dataclass(slots=True)
class Pass:
    """A stretch of rising step numbers."""

    ordinal: int  # from 1; a number that merely repeats does not raise it
    began_ns: int
    first_place: int
    offset: int  # from a step's number to its place
    highest_number: int = NO_STEP


@dataclass(slots=True)
class _CurrentPass:
    """The pass that a rank is in."""

    index: int
    since_ns: int  # when the rank began it, or was first seen in it
    is_anchored: bool  # The rank was seen to begin it.


class StepOrder:
    """Gives places to steps. It takes each rank's in their own order, in any number of pieces."""

    def __init__(self, has_gaps: bool = False) -> None:
        """With `has_gaps`, steps may be left out between one pass and the next."""
        self._passes = [Pass(ordinal=1, began_ns=-NEVER, first_place=0, offset=0)]
        self._stride = 2 if has_gaps else 1
        self._current: dict[int, _CurrentPass] = {}  # by rank
        self._steps = np.zeros(0, _STEP)  # by rank, and then by start
        self._highest_place = NO_STEP

    @property
    def begins_again(self) -> bool:
        """Whether step numbers have begun again, so that places differ from numbers."""
        return len(self._passes) > 1

    def add(self, spans: Mapping[str, Array], seen_from_start: Container[int]) -> Array:
        """Takes steps by their `rank`, `start`, `end` and `step`, and returns their places.

        `seen_from_start` has the ranks whose passes can simply be counted.
        """
        numbers = spans["step"]
        if not len(numbers):
            return numbers
        known = self._last_steps(_KEPT_STEPS if self.begins_again else 1)
        # While numbers only rise, the first and the last of a rank's steps say all there is.
        edges = None if self.begins_again else _edges_of_rising_runs(spans)
        if edges is not None and not self._goes_back(known, spans, edges):
            self._add(known, {name: spans[name][edges] for name in _GIVEN}, seen_from_start)
            return numbers
        return self._add(known, spans, seen_from_start)

    def _goes_back(self, known: Array, spans: Mapping[str, Array], edges: Array) -> bool:
        steps, _ = _sorted_with(known, {name: spans[name][edges] for name in _GIVEN})
        return bool((_number_goes_back(steps) & ~run_starts(steps["rank"])).any())

    def _add(
        self, known: Array, spans: Mapping[str, Array], seen_from_start: Container[int]
    ) -> Array:
        steps, order = _sorted_with(known, spans)
        self._steps = steps

        is_new = order >= len(known)
        is_ranks_first = np.diff(steps["rank"], prepend=-1) != 0
        for rank, end_ns in steps[["rank", "end"]][is_ranks_first & is_new].tolist():
            self._current.setdefault(rank, _CurrentPass(0, end_ns, rank in seen_from_start))
        begins_pass = _number_goes_back(steps) & is_new & ~is_ranks_first
        if self.begins_again or begins_pass.any():
            self._assign_passes(is_new, is_ranks_first, begins_pass, seen_from_start)
            self._assign_places(np.flatnonzero(is_new))
        self._highest_place = int(steps["place"].max(initial=self._highest_place))
        places = np.empty(len(steps), np.int64)
        places[order] = steps["place"]
        return places[len(known) :]

    def is_undecided(self, ranks: Array, numbers: Array, starts_ns: Array) -> Array:
        """Whether each event may be of a step that begins a pass, and has not been added yet."""
        last = self._last_steps(1)
        if not len(last):
            return np.zeros(len(ranks), bool)
        of_rank = np.searchsorted(last["rank"], ranks).clip(max=len(last) - 1)
        is_after_last = (last["rank"][of_rank] == ranks) & (starts_ns >= last["end"][of_rank])
        return np.asarray(is_after_last & (numbers >= 0) & (numbers <= last["step"][of_rank]))

    def places(self, ranks: Array, numbers: Array, starts_ns: Array) -> Array:
        """The place of each event's step: the last of its number that had begun on its rank."""
        if not self.begins_again or not len(ranks):
            return numbers
        steps = self._steps
        previous = self._previous_steps(ranks, starts_ns)
        nearest = steps.take(previous.clip(min=0))
        is_older_than_kept = (nearest["rank"] != ranks) | (nearest["start"] > starts_ns)

        # An event with a higher number is of a step that has not finished, in the same pass.
        is_ahead = ~is_older_than_kept & (nearest["step"] < numbers)
        offsets = nearest["place"] - nearest["step"]
        places = np.where(is_ahead & (nearest["place"] >= 0), numbers + offsets, NO_STEP)

        # An event from before the steps that are kept has a place only if no pass came before it.
        is_in_first_pass = is_older_than_kept & (starts_ns < self._passes[1].began_ns)
        places[is_in_first_pass] = numbers[is_in_first_pass]

        # Any other event is of a recent step with its number. Of several, the latest is set last.
        is_after_all_known = is_ahead & (starts_ns >= nearest["end"])
        may_be_known = ~is_older_than_kept & ~is_after_all_known
        for lag in reversed(range(_LOOK_BACK_STEPS)):
            earlier = (previous - lag).clip(min=0)
            is_its_step = (steps["rank"][earlier] == ranks) & (steps["step"][earlier] == numbers)
            is_its_step &= may_be_known
            places[is_its_step] = steps["place"][earlier[is_its_step]]
        return np.where(numbers >= 0, places, NO_STEP)

    def current_place(self, rank: int, number: int, since_ns: int) -> int:
        """The place of the step that a rank has been in since then; -1 if its pass is over."""
        current = self._current.get(rank)
        if not current or current.index <= 0 or number < 0:
            return number
        if current.is_anchored and since_ns < current.since_ns:
            return NO_STEP
        return number + self._passes[current.index].offset

    def pass_of(self, place: int) -> Pass:
        """The pass that has this place."""
        index = bisect_right(self._passes, place, key=_by_first_place) - 1
        return self._passes[max(index, 0)]

    def pass_after(self, place: int) -> Pass | None:
        """The next pass with a higher ordinal than this place's."""
        index = bisect_right(self._passes, self.pass_of(place).ordinal, key=_by_ordinal)
        return self._passes[index] if index < len(self._passes) else None

    def first_pass_with_ordinal_of(self, place: int) -> Pass:
        """The pass that has this place, or an earlier one if only a repeated number parts them."""
        return self._passes[bisect_left(self._passes, self.pass_of(place).ordinal, key=_by_ordinal)]

    def number(self, place: int) -> int:
        """The number that the job gave to the step in this place."""
        return place - self.pass_of(place).offset

    def numbers(self, places: Array) -> Array:
        """`number`, for each of these places."""
        if not self.begins_again:
            return places
        first_places, _, offsets = self._pass_columns()
        return np.asarray(
            places - offsets[(first_places.searchsorted(places, "right") - 1).clip(0)]
        )

    def _pass_columns(self) -> Array:
        """Of all passes: their first places, the places after their last, and their offsets."""
        first_places = [each.first_place for each in self._passes]
        offsets = [each.offset for each in self._passes]
        return np.array([first_places, [*first_places[1:], NEVER], offsets])

    def _pass_index_at(self, time_ns: int) -> int:
        return max(bisect_right(self._passes, time_ns, key=_by_began_ns) - 1, 0)

    def _last_steps(self, count: int) -> Array:
        """Each rank's last so many steps."""
        ranks = self._steps["rank"]
        steps_to_end = np.searchsorted(ranks, ranks, "right") - np.arange(len(ranks))
        return self._steps.compress(steps_to_end <= count)

    def _previous_steps(self, ranks: Array, starts_ns: Array) -> Array:
        """For each event, the index of the last step that sorts before it, by rank and start."""
        steps = self._steps
        order = np.lexsort((np.r_[steps["start"], starts_ns], np.r_[steps["rank"], ranks]))
        previous = np.empty(len(order), np.int64)
        previous[order] = np.cumsum(order < len(steps)) - 1
        return previous[len(steps) :]

    def _assign_passes(
        self,
        is_new: Array,
        is_ranks_first: Array,
        begins_pass: Array,
        seen_from_start: Container[int],
    ) -> None:
        """Goes through all ranks' new stretches of rising numbers, in the order of their starts."""
        steps = self._steps
        firsts = np.flatnonzero(is_ranks_first | begins_pass | (is_new != np.roll(is_new, 1)))
        stops = [*firsts[1:].tolist(), len(steps)]
        stretches = [
            (int(steps["start"][first]), first, stop)
            for first, stop in zip(firsts.tolist(), stops, strict=True)
            if is_new[first]
        ]
        can_count = all(rank in seen_from_start for rank in self._current)
        for start_ns, first, stop in sorted(stretches):
            current = self._current[int(steps["rank"][first])]
            if begins_pass[first]:
                index = current.index + 1 if can_count else self._match_by_time(current, start_ns)
                if index == len(self._passes):
                    self._begin_pass(steps[first - 1], steps[first])
                current.index = index
                current.since_ns = start_ns
                current.is_anchored = True
            elif not current.is_anchored:
                index = self._pass_index_at(current.since_ns)
                current.index = index
            elif start_ns < current.since_ns:  # These steps have come late.
                index = min(self._pass_index_at(start_ns), current.index)
            else:
                index = current.index

            steps["pass"][first:stop] = index
            if index != _UNKNOWN_PASS:
                its_pass = self._passes[index]
                last_number = int(steps["step"][stop - 1])
                its_pass.highest_number = max(its_pass.highest_number, last_number)

    def _match_by_time(self, current: _CurrentPass, start_ns: int) -> int:
        """The index of the pass that a rank begins, for when passes cannot be counted."""
        count = len(self._passes)
        after = bisect_left(self._passes, start_ns, key=_by_began_ns)
        neighbours = [i for i in (after - 1, after) if max(current.index, 0) < i < count]

        def distance_ns(index: int) -> int:
            return abs(self._passes[index].began_ns - start_ns)

        if neighbours:
            nearest = min(neighbours, key=distance_ns)
            if distance_ns(nearest) <= max((start_ns - current.since_ns) // 2, _MIN_TOLERANCE_NS):
                return nearest
        return count if after == count else _UNKNOWN_PASS

    def _begin_pass(self, previous_step: np.void, step: np.void) -> None:
        last = self._passes[-1]
        highest = max(self._highest_place, last.highest_number + last.offset, last.first_place)
        place = highest + self._stride
        is_repeat = step["step"] >= previous_step["step"]
        new = Pass(
            ordinal=last.ordinal if is_repeat else last.ordinal + 1,
            began_ns=max(int(step["start"]), last.began_ns),
            first_place=place,
            offset=place - int(step["step"]),
        )
        self._passes.append(new)

    def _assign_places(self, new: Array) -> None:
        steps = self._steps
        first_places, stop_places, offsets = self._pass_columns()[:, steps["pass"][new]]
        steps["place"][new] = usual = steps["step"][new] + offsets
        is_usual = (first_places <= usual) & (usual < stop_places)
        new = new[~is_usual | (steps["pass"][new] == _UNKNOWN_PASS)]

        places = []
        for rank, end_ns, number, index in steps[["rank", "end", "step", "pass"]][new].tolist():
            place = self._place_in(index, number)
            if place == NO_STEP and index != _UNKNOWN_PASS:
                # Its numbers go on, while another rank's began again and have caught up with them.
                later = self._pass_index_at(end_ns)
                if later > index and number <= self._passes[later].highest_number:
                    place = self._place_in(later, number)
                    self._current[rank].index = max(later, self._current[rank].index)
            places.append(place)
        steps["place"][new] = places

    def _place_in(self, index: int, number: int) -> int:
        """The place of a step number in one pass; -1 if it lies outside that."""
        if index == _UNKNOWN_PASS:
            return NO_STEP
        place = number + self._passes[index].offset
        is_last_pass = index + 1 == len(self._passes)
        stop = NEVER if is_last_pass else self._passes[index + 1].first_place
        return place if self._passes[index].first_place <= place < stop else NO_STEP


def _sorted_with(known: Array, spans: Mapping[str, Array]) -> tuple[Array, Array]:
    """Known and new steps by rank and start; and where each was, with the known ones first."""
    new = np.zeros(len(spans["step"]), _STEP)
    for column in _GIVEN:
        new[column] = spans[column]
    new["place"] = new["step"]
    steps = concat_rows([known, new])
    order = np.lexsort((steps["start"], steps["rank"]))
    return steps.take(order), order


def _edges_of_rising_runs(spans: Mapping[str, Array]) -> Array | None:
    """The first and last of each run of one rank's steps; None unless numbers rise in each."""
    is_first = run_starts(spans["rank"])
    rises = (np.diff(spans["step"]) > 0) & (np.diff(spans["start"]) >= 0)
    if not (rises | is_first[1:]).all():
        return None
    return np.flatnonzero(is_first | np.append(is_first[1:], True))


def _number_goes_back(steps: Array) -> Array:
    """Whether each step's number is no higher than the last. Overlapping spans are one step."""
    previous = {name: np.roll(steps[name], 1) for name in ("step", "start", "end")}
    is_repeat = (steps["step"] == previous["step"]) & (steps["start"] >= previous["end"])
    is_lower = steps["step"] < previous["step"]
    return np.asarray((is_lower | is_repeat) & (steps["start"] > previous["start"]))
