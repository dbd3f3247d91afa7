"""Tells which of the ranks' calls are one collective, and what its members have in common."""

from functools import cached_property

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, number_distinct
from ticktrace_analysis.model.parts import Trait
from ticktrace_analysis.model.spans import match_collectives
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable


class MatchedCalls:
    """The collectives and messages of some step summaries. A step needs all its ranks.

    Messages of one step, group and size count as one, since both ends of any of them may wait.
    """

    def __init__(self, rows: SparseTable, calls: SparseTable, places: Array) -> None:
        """`calls` has the attempt's group ids, and `places` each row's step."""
        self.calls = calls
        self.row = np.repeat(np.arange(len(rows)), rows["collectives"])  # of each call
        self._rows = rows
        self._places = places

    @cached_property
    def places(self) -> Array:
        """Each call's step."""
        return np.asarray(self._places.take(self.row))

    @cached_property
    def is_message(self) -> Array:
        """Whether each call is between two ranks, or in no known group."""
        return np.asarray(self.calls["traits"] & Trait.MESSAGE > 0)

    @cached_property
    def is_matched(self) -> Array:
        """Whether each call's number in `ids` means anything."""
        return np.asarray(
            (self.calls["group"] >= 0) & (~self.is_message | (self.calls["seq"] >= 0))
        )

    @cached_property
    def ids(self) -> Array:
        """For each call a number from 0, which is the same on all members."""
        calls = self.calls
        step = self.places
        rank = self._rows["rank"].take(self.row)
        # A wait for a collective of an earlier step is compared with the other ranks' waits for it.
        group = calls["group"].astype(np.int32) * 2 + (calls["traits"] & Trait.WAIT > 0)
        seq = calls["seq"]
        if not self.is_message.any():
            return match_collectives(group, seq, step, rank)
        messages = np.flatnonzero(self.is_message)
        alike = number_distinct(group[messages], step[messages], calls["bytes"][messages])
        others = np.flatnonzero(~self.is_message)
        ids = np.empty(len(calls), np.int64)
        ids[messages] = alike
        matched = match_collectives(group[others], seq[others], step[others], rank[others])
        ids[others] = matched + alike.max() + 1
        return ids

    def least(self, values: Array) -> Array:
        """By id, the least of these values, of which each call has one."""
        least = np.full(self.ids.max() + 1, INT64_MAX)
        np.minimum.at(least, self.ids, values)
        return least

    @cached_property
    def transfer_ns(self) -> Array:
        """For each call, the least time for which it blocks any member; 0 if that is not known."""
        return np.asarray(self.least(self.calls["blocking_ns"]).take(self.ids) * self.is_matched)

    def sum_by_row(self, values: Array) -> Array:
        """For each summary, the sum of its calls' values."""
        return np.bincount(self.row, values, len(self._rows)).astype(np.int64)
