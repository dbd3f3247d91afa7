"""The steps among some spans. A *cell* is one step of one stream, with the time since its last."""

import numpy as np

from ticktrace_analysis.model.arrays import run_starts
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable

_LOOK_BACK_STEPS = 64  # A device's span may begin this many steps after its own.


def is_step(spans: SparseTable) -> Array:
    """Whether each span is that of a numbered step."""
    return np.asarray((spans["part"] == Part.STEP) & (spans["step"] >= 0))


class Cells:
    """Its arrays have an item for each cell: by stream, and within that by start."""

    def __init__(self, spans: SparseTable) -> None:
        """There has to be a step among the spans. Overlapping spans of one number are one step."""
        self._spans = spans
        positions = np.flatnonzero(is_step(spans))
        keys = spans["start"].take(positions), spans["stream"].take(positions)
        self._step_positions = positions.take(np.lexsort(keys))
        steps = spans.take(self._step_positions)

        is_first = run_starts(steps["stream"], steps["step"])
        is_after_last = (steps["start"][1:] >= steps["end"][:-1]) & (np.diff(steps["start"]) > 0)
        is_first[1:] |= is_after_last
        firsts = np.flatnonzero(is_first)
        self._cell_of_step = np.cumsum(is_first) - 1

        self.count = len(firsts)
        self.stream = steps["stream"].take(firsts)
        self.number = steps["step"].take(firsts)
        self.tid = steps["tid"].take(firsts)  # the thread that has the step span
        self.start = steps["start"].take(firsts)
        self.end = np.maximum.reduceat(steps["end"], firsts)
        self.index = np.minimum.reduceat(steps["index"], firsts)

        # Where a cell's time begins: at the end of the step before it, or else at its own start.
        self._number_rise = np.diff(self.number, prepend=0)
        follows = ~run_starts(self.stream) & (self._number_rise <= 1)
        self.gap_start = np.where(follows, np.minimum(np.roll(self.end, 1), self.start), self.start)

    def doubt_order(self, lacks_events: Array) -> None:
        """Where events are missing before a cell, only the next number shows that it follows."""
        is_doubtful = lacks_events & (self._number_rise != 1)
        self.gap_start = np.where(is_doubtful, self.start, self.gap_start)

    def locate_spans(self) -> Array:
        """Each span's cell; -1 if it has none, or its step has not finished."""
        spans = self._spans
        number = spans["step"]
        start = spans["start"]
        current, following = self._neighbours()
        # The item at -1 stands for no cell.
        numbers = np.append(self.number, -2)
        is_within = start < np.append(self.end, 0).take(current)
        is_within &= current >= 0
        cell = np.where(is_within & ((numbers.take(current) == number) | (number < 0)), current, -1)
        cell[self._step_positions] = self._cell_of_step

        rest = np.flatnonzero(cell < 0)
        following = following.take(rest)
        is_in_gap = (number[rest] < 0) & (start[rest] >= self.gap_start.take(following))
        is_on_device = self._is_timed_on_device(rest, current.take(rest))
        is_ahead = (following >= 0) & (is_in_gap | (numbers.take(following) == number[rest]))
        cell[rest[is_ahead]] = following[is_ahead]

        # What the host begins after its last step may be of one that begins the numbers again.
        may_lag = is_on_device | (~is_ahead & ((following >= 0) | is_within[rest]))
        lagging = rest[may_lag & (number[rest] >= 0)]
        self._look_back(cell, lagging, current[lagging])
        return cell

    def _is_timed_on_device(self, chosen: Array, current: Array) -> Array:
        """A device's collectives have no trait that says so, but a thread of their own."""
        spans = self._spans
        has_trait = spans["traits"] & Trait.ON_DEVICE > 0
        if not has_trait.any():
            return np.zeros(len(chosen), bool)
        is_of_device = np.isin(spans["stream"].take(chosen), spans["stream"][has_trait])
        is_of_device &= spans["part"].take(chosen) >= Part.COLLECTIVE
        is_of_device &= spans["tid"].take(chosen) != self.tid.take(current)
        return np.asarray(has_trait.take(chosen) | is_of_device)

    def _neighbours(self) -> tuple[Array, Array]:
        """For each span, the last cell of its stream that has begun, and the next; or -1."""
        stream = self._spans["stream"]
        firsts = np.flatnonzero(run_starts(self.stream))
        lasts = np.append(firsts[1:], self.count) - 1
        # The streams are laid end to end on one axis. Those without cells share a place after all.
        place = np.full(stream.max() + 1, len(firsts))
        place[self.stream[firsts]] = np.arange(len(firsts))
        place = place.take(stream)
        origins = np.append(self.start[firsts] - 1, 0)
        lengths = np.append(self.start[lasts], 0) - origins
        offsets = np.cumsum(lengths + 1) - lengths - 1

        elapsed = np.minimum(
            (self._spans["start"] - origins.take(place)).clip(0), lengths.take(place)
        )
        cell_keys = self.start + np.repeat((offsets - origins)[:-1], lasts - firsts + 1)
        following = np.searchsorted(cell_keys, offsets.take(place) + elapsed, "right")
        has_current = following > np.append(firsts, self.count).take(place)
        has_following = following <= np.append(lasts, -1).take(place)
        return np.where(has_current, following - 1, -1), np.where(has_following, following, -1)

    def _look_back(self, cell: Array, lagging: Array, candidate: Array) -> None:
        """Gives each of these spans the latest cell of its number, from its `candidate` back."""
        for _ in range(_LOOK_BACK_STEPS):
            is_own = (candidate >= 0) & (self.stream[candidate] == self._spans["stream"][lagging])
            is_match = is_own & (self.number[candidate] == self._spans["step"][lagging])
            cell[lagging[is_match]] = candidate[is_match]
            lagging = lagging[is_own & ~is_match]
            candidate = candidate[is_own & ~is_match] - 1
            if not len(lagging):
                return
