"""Puts all hosts on the clock of one, from the collectives that they share.

A collective ends on all its ranks at about the same time, which gives the estimate. None of them
ends before all have begun, which gives the bound. A clock's rate is taken as constant for a minute.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import spans
from ticktrace_analysis.model.arrays import coded, mapped, numbers
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_schemas.rows import Array, Flag, groups

_SEGMENT_NS, _FEWEST_IN_SEGMENT = 60e9, 30
_MOST_DRIFT = 1e-3  # between two clocks, each of which NTP slews by at most 500 ppm


@dataclass(frozen=True, eq=False)
class Clock:
    """Of one host. Its offsets from the reference are linear between the knots."""

    origin_ns: int
    knots: Array  # on its own clock, from the origin
    offsets: Array
    error_bound_ns: int | None  # None: it shares no collective, and stays as it is
    end_spread_ns: int = 0  # how far the ends of collectives typically still disagree
    collectives: int = 0

    def align(self, ns: Array) -> Array:
        offsets = np.interp(ns - self.origin_ns, self.knots, self.offsets)
        return np.asarray(ns - np.rint(offsets).astype(np.int64))

    @property
    def drift_ppm(self) -> float:
        return float((self.offsets[-1] - self.offsets[0]) / max(np.ptp(self.knots), 1) * 1e6)


def clock_names(rows: pa.Table, prefix: str = "") -> tuple[Array, list[str]]:
    """Each row's clock: its host's, or for a file that names none, its rank's."""
    hosts = rows[f"{prefix}host"]
    codes, texts = coded(hosts.cast(pa.string()).fill_null("") if hosts.null_count else hosts)
    names, ranks = texts.to_pylist(), numbers(rows[f"{prefix}rank"]).astype(np.int64)
    is_nameless = np.array([not name for name in names], bool)[codes]
    keys, places = np.unique(np.where(is_nameless, -2 - ranks, codes), return_inverse=True)
    return places, [names[key] if key >= 0 else f"rank {-2 - key}" for key in keys.tolist()]


def estimate(rows: pa.Table) -> dict[str, Clock]:
    """By name, the reference first. Nothing if the rows have one clock, or no collectives."""
    which, names = clock_names(rows)
    if len(names) < 2:
        return {}
    at = np.flatnonzero(
        mapped(rows["kind"], "span".__eq__) & (numbers(rows["flags"]) & Flag.UNFINISHED == 0)
    )
    found = spans.read(rows.select(spans.COLUMNS).take(at), CommunicationGroups())
    talks = (found["traits"] & spans.Trait.SYNCHRONISES > 0) & (found["group"] >= 0)
    talks &= (found["part"] == spans.Part.COLLECTIVE) & ((found["seq"] >= 0) | (found["step"] >= 0))
    if not talks.any():
        return {}
    found, owners, starts = found[talks], which[at[talks]], numbers(rows["start_ns"])
    same, ends, ranks = spans.matches(found), starts + numbers(rows["duration_ns"]), rows["rank"]
    hosts = [
        _Host(names[code], int(numbers(ranks)[own].min()), starts[own].min(), ends[own].max())
        for code, own in groups(which).items()
    ]
    for code, own in groups(owners).items():
        hosts[code].take(same[own], found["start"][own], found["end"][own])
    return _chain(sorted(hosts, key=lambda host: (not len(host.keys), host.rank)), same.max() + 1)


def apply(rows: pa.Table, clocks: dict[str, Clock]) -> pa.Table:
    """A flow's start is on its peer's clock."""
    starts = numbers(rows["start_ns"])
    ends, is_flow = starts + numbers(rows["duration_ns"]), mapped(rows["kind"], "flow".__eq__)
    new_starts, new_ends = _aligned(starts, rows, "", clocks), _aligned(ends, rows, "", clocks)
    if is_flow.any():
        new_starts[is_flow] = _aligned(starts[is_flow], rows.filter(is_flow), "peer_", clocks)
    for name, column in (("start_ns", new_starts), ("duration_ns", new_ends - new_starts)):
        rows = rows.set_column(rows.column_names.index(name), rows.field(name), pa.array(column))
    return rows


def _aligned(ns: Array, rows: pa.Table, prefix: str, clocks: dict[str, Clock]) -> Array:
    (which, names), aligned = clock_names(rows, prefix), ns.copy()
    for code, at in groups(which).items():
        if clock := clocks.get(names[code]):
            aligned[at] = clock.align(ns[at])
    return aligned


class _Host:
    def __init__(self, name: str, rank: int, first_ns: int, last_ns: int) -> None:
        self.name, self.rank, self.origin_ns = name, rank, int(first_ns)
        self.length_ns = float(last_ns - first_ns)
        self.keys = self.starts = self.ends = np.zeros(0, np.int64)

    def take(self, keys: Array, starts: Array, ends: Array) -> None:
        """Of its ranks, the last to begin and the first to end give the tightest bound."""
        self.keys, places = np.unique(keys, return_inverse=True)
        self.starts, self.ends = np.full((2, len(self.keys)), [[-(1 << 63)], [(1 << 63) - 1]])
        np.maximum.at(self.starts, places, starts)
        np.minimum.at(self.ends, places, ends)

    def unmoved(self, error_bound_ns: int | None) -> Clock:
        return Clock(self.origin_ns, np.zeros(1), np.zeros(1), error_bound_ns)

    def fit(self, starts: Array, ends: Array, errors: Array) -> Clock:
        """Takes its collectives' times on the reference, with their errors, or -1 where unknown."""
        at = np.flatnonzero(errors >= 0)
        at = at[np.argsort(self.ends[at])]
        when, offset = (self.ends[at] - self.origin_ns).astype(float), self.ends[at] - ends[at]
        least = self.starts[at] - ends[at] - errors[at]
        most = self.ends[at] - starts[at] + errors[at]
        count = max(min(int(np.ptp(when) / _SEGMENT_NS), len(at) // _FEWEST_IN_SEGMENT), 1)
        segments = np.array_split(np.arange(len(at)), count)
        knots = np.array([0, *(when[s[0]] for s in segments[1:]), self.length_ns])
        edges = [np.array(pair) for pair in pairwise(knots)]
        lines = np.array(
            [_line(when[s], offset[s], e) for s, e in zip(segments, edges, strict=True)]
        )
        offsets = (np.r_[lines[0, 0], lines[:, 1]] + np.r_[lines[:, 0], lines[-1, 1]]) / 2
        spread = float(np.median(np.abs(offset - np.interp(when, knots, offsets))))
        if np.abs(offsets).max() <= spread:  # The clocks agree better than the ends can tell.
            offsets *= 0
        estimated = np.interp(when, knots, offsets)
        bound = max(
            _bound(when[s], (least - estimated)[s], (most - estimated)[s], e)
            for s, e in zip(segments, edges, strict=True)
        )
        # The limits hold at some moment of each collective, and an offset moves a little meanwhile.
        bound += _MOST_DRIFT * float((self.ends[at] - self.starts[at]).mean())
        return Clock(self.origin_ns, knots, offsets, int(bound) + 1, int(spread), len(at))


def _chain(hosts: list[_Host], count: int) -> dict[str, Clock]:
    """A host that shares no collective with the reference goes by one that does."""
    (starts, ends), errors = np.zeros((2, count), np.int64), np.full(count, -1)
    clocks: dict[str, Clock] = {}
    known = -1
    while len(clocks) > known:
        known = len(clocks)
        for host in hosts:
            if host.name in clocks or (clocks and not (errors[host.keys] >= 0).any()):
                continue
            shared = starts[host.keys], ends[host.keys], errors[host.keys]
            clock = clocks[host.name] = host.fit(*shared) if clocks else host.unmoved(0)
            new = errors[host.keys] < 0
            keys = host.keys[new]
            starts[keys], ends[keys] = clock.align(host.starts[new]), clock.align(host.ends[new])
            errors[keys] = clock.error_bound_ns
    return clocks | {host.name: host.unmoved(None) for host in hosts if host.name not in clocks}


def _line(when: Array, offsets: Array, at: Array) -> Array:
    """Through the medians of the first and the last third, so that a late end moves nothing."""
    third = max(len(when) // 3, 1)
    run = np.median(when[-third:]) - np.median(when[:third])
    rise = np.median(offsets[-third:]) - np.median(offsets[:third])
    slope = np.clip(rise / run, -_MOST_DRIFT, _MOST_DRIFT) if run > 0 and len(when) >= 6 else 0.0
    return np.asarray(np.median(offsets - slope * when) + slope * at)


def _bound(when: Array, least: Array, most: Array, edges: Array) -> float:
    """The furthest that a line between these limits gets from zero, from edge to edge."""
    third, furthest = max(len(when) // 3, 1), 0.0
    thirds = np.arange(third), np.arange(len(when) - third, len(when))
    for edge, near, far in ((edges[0], *thirds), (edges[1], *thirds[::-1])):
        for upper, lower in ((most, least), (-least, -most)):
            a, b = near[upper[near].argmin()], far[lower[far].argmax()]
            run, beyond = abs(when[a] - when[b]), abs(edge - when[a])
            slope = min((upper[a] - lower[b]) / run if run else np.inf, 2 * _MOST_DRIFT)
            furthest = max(furthest, upper[a] + max(slope, 0) * beyond)
    return furthest
