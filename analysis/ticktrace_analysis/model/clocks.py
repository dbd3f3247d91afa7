"""Puts all hosts on the clock of one, from the collectives that they share.

A collective ends on all its ranks at about the same time, which gives the estimate. None of them
ends before all have begun, which gives the bound. A clock's rate is taken as constant for a minute.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import spans
from ticktrace_analysis.model.arrays import (
    INT64_MAX,
    INT64_MIN,
    dictionary_codes,
    distinct,
    equals,
    number_distinct,
    numbers,
)
from ticktrace_analysis.model.parts import Trait
from ticktrace_schemas.rows import Array, layout, positions_by_key
from ticktrace_schemas.sparse import SparseTable

# A rank's call of a collective that ends on all its ranks at once, or its wait for one.
CALL = layout(i8="step seq start end", i4="rank group host", u2="traits")

_SEGMENT_NS = 60e9
_MIN_COLLECTIVES_IN_SEGMENT = 30
_MIN_COLLECTIVES_FOR_DRIFT = 6
_MIN_BLOCKED_NS = 50_000  # A shorter wait has found its collective complete.
_MAX_DRIFT = 1e-3  # between two clocks, each of which NTP slews by at most 500 ppm


@dataclass(frozen=True, eq=False)
class Clock:
    """One host's clock, as its offsets from the reference. They are linear between the knots."""

    origin_ns: int
    knots: Array  # nanoseconds from the origin, on its own clock
    offsets: Array  # nanoseconds, at each knot
    error_bound_ns: int | None  # None: it shares no collective, and stays as it is
    end_spread_ns: int = 0  # how far the ends of collectives typically still disagree
    collectives: int = 0

    def align(self, ns: Array) -> Array:
        """Times on this clock, as times on the reference."""
        offsets = np.interp(ns - self.origin_ns, self.knots, self.offsets)
        return np.asarray(ns - np.rint(offsets).astype(np.int64))

    @property
    def drift_ppm(self) -> float:
        """How much faster it runs than the reference."""
        return float((self.offsets[-1] - self.offsets[0]) / max(np.ptp(self.knots), 1) * 1e6)

    @property
    def minutes_per_rate(self) -> float:
        """For how long it takes one rate. That is over a minute where collectives are few."""
        return float(np.ptp(self.knots) / max(len(self.knots) - 1, 1) / _SEGMENT_NS)

    @property
    def edges_ns(self) -> Array:
        """Its first and its last knot, as Unix times on its own clock."""
        return np.asarray(self.origin_ns + np.rint(self.knots[[0, -1]]).astype(np.int64))

    def offsets_between(self, since_ns: int, until_ns: int) -> tuple[Array, Array]:
        """A stretch of its own time as Unix times, its start and the knots in it, with offsets."""
        knots_ns = self.origin_ns + np.rint(self.knots).astype(np.int64)
        times_ns = np.r_[since_ns, knots_ns[(knots_ns > since_ns) & (knots_ns < until_ns)]]
        return times_ns, np.interp(times_ns - self.origin_ns, self.knots, self.offsets)


class HostTime(NamedTuple):
    """A host's lowest rank, and the time of its events on its own clock."""

    lowest_rank: int
    first_ns: int
    last_ns: int

    def joined(self, other: "HostTime") -> "HostTime":
        """The same for the events of both."""
        return HostTime(
            min(self.lowest_rank, other.lowest_rank),
            min(self.first_ns, other.first_ns),
            max(self.last_ns, other.last_ns),
        )


def clock_names(rows: pa.Table, prefix: str = "") -> tuple[Array, list[str]]:
    """Each row's clock as an index, and the clocks' names: the host, or without one the rank."""
    hosts = rows[f"{prefix}host"]
    if hosts.null_count:
        hosts = hosts.cast(pa.string()).fill_null("")
    host_codes, host_texts = dictionary_codes(hosts)
    host_names = host_texts.to_pylist()
    ranks = numbers(rows[f"{prefix}rank"]).astype(np.int64)
    is_nameless = np.array([not name for name in host_names], bool)[host_codes]
    # Ranks become negative keys, so that none is taken for a host.
    keys, indexes = distinct(np.where(is_nameless, -2 - ranks, host_codes))
    return indexes, [host_names[key] if key >= 0 else f"rank {-2 - key}" for key in keys.tolist()]


def estimate(times: dict[str, HostTime], calls: SparseTable) -> dict[str, Clock]:
    """The clocks by name, the reference first. None if there is only one, or no collective.

    A `CALL`'s `host` is a position in `times`.
    """
    calls = calls.take(np.argsort(calls["start"], kind="stable"))
    is_wait = calls["traits"] & Trait.WAIT > 0
    collectives = calls.where(~is_wait)
    if len(times) < 2 or not len(collectives):
        return {}
    collectives = collectives.where(_is_end_timely(collectives, calls.where(is_wait)))

    hosts = [_Host(name, *time) for name, time in times.items()]
    ids = _match(collectives)
    for host, own in positions_by_key(collectives["host"]).items():
        hosts[host].set_collectives(ids[own], collectives["start"][own], collectives["end"][own])
    hosts.sort(key=lambda host: (not len(host.ids), host.lowest_rank))
    return _fit_all(hosts, ids.max() + 1)


def join(rough: Clock, bounds_ns: list[int], stretches: list[Clock | None]) -> Clock:
    """A host's clock from its clocks in the stretches between these times of the reference.

    `rough` is its clock for the whole time, which stands in where a stretch has none.
    """
    parts = [clock or rough for clock in stretches]
    on_reference = np.array(bounds_ns)
    own_ns = (2 * on_reference - rough.align(on_reference)).tolist()
    points = [
        clock.offsets_between(*edges) for clock, edges in zip(parts, pairwise(own_ns), strict=True)
    ]
    points.append(parts[-1].offsets_between(own_ns[-1], own_ns[-1]))
    times_ns, offsets = map(np.concatenate, zip(*points, strict=True))
    return Clock(
        origin_ns=own_ns[0],
        knots=(times_ns - own_ns[0]).astype(float),
        offsets=offsets,
        error_bound_ns=max(clock.error_bound_ns or 0 for clock in parts),
        end_spread_ns=int(np.median([clock.end_spread_ns for clock in parts])),
        collectives=sum(clock.collectives for clock in stretches if clock) or rough.collectives,
    )


def apply(rows: pa.Table, clocks: dict[str, Clock]) -> pa.Table:
    """The rows with their times on the reference. A flow's start is on its peer's clock."""
    starts = numbers(rows["start_ns"])
    new_starts = _aligned(starts, rows, "", clocks)
    new_ends = _aligned(starts + numbers(rows["duration_ns"]), rows, "", clocks)
    is_flow = equals(rows["kind"], "flow")
    if is_flow.any():
        new_starts[is_flow] = _aligned(starts[is_flow], rows.filter(is_flow), "peer_", clocks)
    for name, column in (("start_ns", new_starts), ("duration_ns", new_ends - new_starts)):
        rows = rows.set_column(rows.column_names.index(name), rows.field(name), pa.array(column))
    return rows


def _match(calls: SparseTable) -> Array:
    return spans.match_collectives(calls["group"], calls["seq"], calls["step"], calls["rank"])


def _is_end_timely(collectives: SparseTable, waits: SparseTable) -> Array:
    """Whether each is one whose end was seen when it came, on all its ranks.

    An asynchronous one may be seen to end only when it is waited for, however late that is. So it
    counts if each rank was blocked on it for a while. The bounds hold for late ends too, so all
    count if a rank would be left with none.
    """
    is_async = collectives["traits"] & Trait.ASYNC > 0
    if not is_async.any():
        return np.ones(len(collectives), bool)
    both = SparseTable.join([collectives, waits])
    ids = _match(both)
    of_rank = number_distinct(ids, both["rank"])
    count = len(collectives)
    blocked_ns = np.bincount(of_rank[count:], waits["end"] - waits["start"], len(both))
    is_late = is_async & (blocked_ns[of_rank[:count]] < _MIN_BLOCKED_NS)
    is_timely = ~np.isin(ids[:count], ids[:count][is_late])
    has_every_rank = np.isin(collectives["rank"], collectives["rank"][is_timely]).all()
    return is_timely if has_every_rank else np.ones(count, bool)


def _aligned(ns: Array, rows: pa.Table, prefix: str, clocks: dict[str, Clock]) -> Array:
    row_clocks, names = clock_names(rows, prefix)
    aligned = ns.copy()
    for index, own in positions_by_key(row_clocks).items():
        if names[index] in clocks:
            aligned[own] = clocks[names[index]].align(ns[own])
    return aligned


class _Reference(NamedTuple):
    """By collective id, its times on the reference clock."""

    starts: Array
    ends: Array
    errors: Array  # -1 where it is not known yet


class _Host:
    """The collectives of one clock."""

    def __init__(self, name: str, lowest_rank: int, first_ns: int, last_ns: int) -> None:
        self.name = name
        self.lowest_rank = lowest_rank
        self._origin_ns = int(first_ns)
        self._length_ns = float(last_ns - first_ns)
        self.ids = np.zeros(0, np.int64)
        self.starts = np.zeros(0, np.int64)
        self.ends = np.zeros(0, np.int64)

    def set_collectives(self, ids: Array, starts: Array, ends: Array) -> None:
        """Keeps each collective's last start and first end on this host: the tightest bounds."""
        self.ids, indexes = np.unique(ids, return_inverse=True)
        self.starts = np.full(len(self.ids), INT64_MIN)
        self.ends = np.full(len(self.ids), INT64_MAX)
        np.maximum.at(self.starts, indexes, starts)
        np.minimum.at(self.ends, indexes, ends)

    def unmoved(self, error_bound_ns: int | None) -> Clock:
        """The host's clock as it is, with no offset."""
        return Clock(self._origin_ns, np.zeros(1), np.zeros(1), error_bound_ns)

    def fit(self, reference: _Reference) -> Clock:
        """Fits the host's clock to the reference, by the collectives that both have."""
        shared = np.flatnonzero(reference.errors[self.ids] >= 0)
        shared = shared[np.argsort(self.ends[shared])]
        ids = self.ids[shared]
        starts = self.starts[shared]
        ends = self.ends[shared]
        times = (ends - self._origin_ns).astype(float)
        measured = ends - reference.ends[ids]
        lower = starts - reference.ends[ids] - reference.errors[ids]
        upper = ends - reference.starts[ids] + reference.errors[ids]

        count = min(int(np.ptp(times) / _SEGMENT_NS), len(ids) // _MIN_COLLECTIVES_IN_SEGMENT)
        segments = np.array_split(np.arange(len(ids)), max(count, 1))
        knots = np.array([0, *(times[segment[0]] for segment in segments[1:]), self._length_ns])
        with_edges = list(zip(segments, map(np.array, pairwise(knots)), strict=True))
        lines = np.array([_fit_line(times[s], measured[s], edges) for s, edges in with_edges])
        # At an inner knot two lines meet, and their mean counts.
        from_left = np.r_[lines[0, 0], lines[:, 1]]
        from_right = np.r_[lines[:, 0], lines[-1, 1]]
        offsets = (from_left + from_right) / 2

        spread = float(np.median(np.abs(measured - np.interp(times, knots, offsets))))
        if np.abs(offsets).max() <= spread:  # The clocks agree better than the ends can tell.
            offsets = np.zeros_like(offsets)
        estimated = np.interp(times, knots, offsets)
        below = lower - estimated
        above = upper - estimated
        bound = max(_max_error(times[s], below[s], above[s], edges) for s, edges in with_edges)
        # The limits hold at some moment of each collective, and an offset moves a little meanwhile.
        bound += _MAX_DRIFT * float((ends - starts).mean())
        return Clock(self._origin_ns, knots, offsets, int(bound) + 1, int(spread), len(ids))


def _fit_all(hosts: list[_Host], collectives: int) -> dict[str, Clock]:
    """The first host is the reference. One that shares nothing with it goes by one that does."""
    reference = _Reference(
        np.zeros(collectives, np.int64), np.zeros(collectives, np.int64), np.full(collectives, -1)
    )
    clocks: dict[str, Clock] = {}

    def add(host: _Host, clock: Clock) -> None:
        clocks[host.name] = clock
        is_new = reference.errors[host.ids] < 0
        ids = host.ids[is_new]
        reference.starts[ids] = clock.align(host.starts[is_new])
        reference.ends[ids] = clock.align(host.ends[is_new])
        reference.errors[ids] = clock.error_bound_ns

    add(hosts[0], hosts[0].unmoved(error_bound_ns=0))
    fitted = 0
    while len(clocks) > fitted:
        fitted = len(clocks)
        for host in hosts:
            if host.name not in clocks and (reference.errors[host.ids] >= 0).any():
                add(host, host.fit(reference))
    return clocks | {host.name: host.unmoved(None) for host in hosts if host.name not in clocks}


def _fit_line(times: Array, offsets: Array, edges: Array) -> Array:
    """A line's values at the edges. It goes by medians of thirds, so a late end moves nothing."""
    third = max(len(times) // 3, 1)
    run = np.median(times[-third:]) - np.median(times[:third])
    rise = np.median(offsets[-third:]) - np.median(offsets[:third])
    slope = 0.0
    if run > 0 and len(times) >= _MIN_COLLECTIVES_FOR_DRIFT:
        slope = np.clip(rise / run, -_MAX_DRIFT, _MAX_DRIFT)
    return np.asarray(np.median(offsets - slope * times) + slope * edges)


def _max_error(times: Array, lower: Array, upper: Array, edges: Array) -> float:
    """The furthest that any line between these limits gets from zero, from edge to edge."""
    third = max(len(times) // 3, 1)
    first_third = np.arange(third)
    last_third = np.arange(len(times) - third, len(times))
    furthest = 0.0
    for edge, near, far in (
        (edges[0], first_third, last_third),
        (edges[1], last_third, first_third),
    ):
        for ceiling, floor in ((upper, lower), (-lower, -upper)):
            # The steepest line goes from the floor at the far end to the ceiling at the near end.
            top = near[ceiling[near].argmin()]
            bottom = far[floor[far].argmax()]
            run = abs(times[top] - times[bottom])
            slope = (ceiling[top] - floor[bottom]) / run if run else np.inf
            slope = max(min(slope, 2 * _MAX_DRIFT), 0)
            furthest = max(furthest, ceiling[top] + slope * abs(edge - times[top]))
    return furthest
