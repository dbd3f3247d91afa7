"""Gathers what `clocks` goes by from any number of rows, in bounded memory.

Past its limit it thins out the groups that have the most collectives. It chooses by a hash of the
sequence number, or without one of the step, so all ranks keep the same ones.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import clocks, event_rows, spans
from ticktrace_analysis.model.arrays import (
    dictionary_codes,
    distinct,
    equals,
    number_distinct,
    numbers,
)
from ticktrace_analysis.model.clocks import CALL, Clock, HostTime
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import Part, Trait, classify
from ticktrace_schemas.rows import Array, EventFlag, positions_by_key
from ticktrace_schemas.sparse import SparseTable

MAX_CALLS = 400_000  # each of one rank
_MIN_KEYS_IN_GROUP = 16  # A group with no more is not thinned out, however many ranks there are.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Its multiples are spread evenly.


class ClockSample:
    """Each host's time, and the collectives that end on all their ranks at once."""

    def __init__(self) -> None:
        self._hosts: dict[str, HostTime] = {}
        self._numbers: dict[str, int] = {}  # of the hosts, by name
        self._groups = CommunicationGroups()
        self._halvings: dict[str, int] = defaultdict(int)  # by a group's name
        self._calls = [SparseTable(CALL)]
        self._thin_at = MAX_CALLS

    @property
    def thinning(self) -> int:
        """It has one in so many of the busiest group's collectives."""
        return 1 << max(self._halvings.values(), default=0)

    def add(self, rows: pa.Table) -> None:
        """Takes rows of the store, in any order."""
        if not len(rows):
            return
        row_clocks, names = clocks.clock_names(rows)
        ranks = numbers(rows["rank"])
        starts = numbers(rows["start_ns"])
        ends = starts + numbers(rows["duration_ns"])
        for clock, own in positions_by_key(row_clocks).items():
            new = HostTime(int(ranks[own].min()), int(starts[own].min()), int(ends[own].max()))
            self._hosts[names[clock]] = new.joined(self._hosts.get(names[clock], new))
        host_numbers = [self._numbers.setdefault(name, len(self._numbers)) for name in names]

        positions = self._candidates(rows)
        if not len(positions):
            return
        batch = event_rows.to_batch(rows.select(event_rows.COLUMNS).take(positions))
        every = spans.read(batch, np.arange(len(positions)), self._groups.id_of)
        columns = {name: every[name] for name in CALL.names or () if name != "host"}
        calls = SparseTable(
            CALL, len(every), host=np.take(host_numbers, row_clocks[positions]), **columns
        )
        can_be_matched = (calls["group"] >= 0) & ((calls["seq"] >= 0) | (calls["step"] >= 0))
        self._calls.append(self._kept(calls.where(can_be_matched)))
        if sum(map(len, self._calls)) > self._thin_at:
            self._thin_out()

    def drop_cut_steps(self) -> None:
        """Leaves out the calls that are known only by their place in a rank's first step.

        For rows that begin at some time: ranks differ in how much of that step is among them.
        """
        calls = SparseTable.join(self._calls)
        by_rank = positions_by_key(calls["rank"]).values()
        firsts = [own[calls["start"][own].argmin()] for own in by_rank]
        is_in_first_step = np.isin(calls["step"], calls["step"][firsts])
        self._calls = [calls.where((calls["seq"] >= 0) | ~is_in_first_step)]

    def estimate(self) -> dict[str, Clock]:
        """The clocks by name, the reference first. None if there is only one, or no collective."""
        hosts = {name: self._hosts[name] for name in self._numbers}
        return clocks.estimate(hosts, SparseTable.join(self._calls))

    def _candidates(self, rows: pa.Table) -> Array:
        """The positions of the finished collectives that may be kept. It reads no arguments."""
        category_codes, categories = dictionary_codes(rows["category"])
        name_codes, names = dictionary_codes(rows["name"])
        pairs, pair_index = distinct(category_codes.astype(np.int64) * len(names) + name_codes)
        of_category, of_name = np.divmod(pairs, max(len(names), 1))
        texts = categories.take(of_category).to_pylist(), names.take(of_name).to_pylist()
        synchronises = [
            part == Part.COLLECTIVE and traits & Trait.SYNCHRONISES > 0
            for part, traits in map(classify, *texts)
        ]
        is_candidate = np.array(synchronises, bool)[pair_index] & equals(rows["kind"], "span")
        is_candidate &= numbers(rows["flags"]) & EventFlag.UNFINISHED == 0
        if self.thinning > 1:
            seqs = numbers(rows["seq"])
            numbered = np.flatnonzero(is_candidate & (seqs >= 0))
            codes, groups = dictionary_codes(rows["group"].take(numbered))
            halvings = np.array([self._halvings[name] for name in groups.to_pylist()], np.uint64)
            is_candidate[numbered] = _survives(seqs[numbered], halvings[codes])
        return np.flatnonzero(is_candidate)

    def _kept(self, calls: SparseTable) -> SparseTable:
        ids, id_index = distinct(calls["group"])
        halvings = [self._halvings[self._groups.all[each].name] for each in ids.tolist()]
        return calls.where(_survives(_keys(calls), np.array(halvings, np.uint64)[id_index]))

    def _thin_out(self) -> None:
        calls = SparseTable.join(self._calls)
        while len(calls) > MAX_CALLS * 3 // 4:
            _, firsts = np.unique(number_distinct(calls["group"], _keys(calls)), return_index=True)
            key_counts = np.bincount(calls["group"][firsts])
            busiest = np.flatnonzero(key_counts > max(key_counts.max() // 2, _MIN_KEYS_IN_GROUP))
            if not len(busiest):
                break
            for name in {self._groups.all[each].name for each in busiest.tolist()}:
                self._halvings[name] += 1
            calls = self._kept(calls)
        self._calls = [calls]
        self._thin_at = max(MAX_CALLS, len(calls) * 4 // 3)


def _keys(calls: SparseTable) -> Array:
    return np.where(calls["seq"] >= 0, calls["seq"], calls["step"])


def _survives(keys: Array, halvings: Array) -> Array:
    """Whether each key is left after so many halvings. One that is, is left after fewer too."""
    hashes = keys.astype(np.uint64) * _GOLDEN_RATIO
    return np.asarray(hashes <= np.uint64((1 << 64) - 1) >> halvings)
