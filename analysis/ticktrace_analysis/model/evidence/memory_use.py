"""Each rank's memory over its whole life, on the host and on the device."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_schemas.resources import SAMPLED
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable

_PERIODS = 64
_FIRST_PERIOD_NS = 250_000_000


class MemoryCurve(NamedTuple):
    """One kind of memory. Each array has a row for each rank."""

    floors: Array  # by period: the least that it used, which no peak disturbs; NaN if not known
    pool_floors: Array  # the same, of all that counts towards its limit
    free_bytes: Array  # up to the limit, at its last sample
    limit_bytes: Array  # 0 if that is not known

    def note(self, cells: tuple[Array, Array], own: Array, in_pool: Array, limit: Array) -> None:
        """Takes samples, each with its row and its period. A figure of 0 is not known."""
        for floors, used in ((self.floors, own), (self.pool_floors, in_pool)):
            np.fmin.at(floors, cells, np.where(used > 0, used, np.nan).astype(np.float32))
        self.free_bytes[cells[0]] = limit - in_pool
        self.limit_bytes[cells[0]] = limit


class MemoryUse(EvidenceSource):
    """Divides the time since each rank's first sample into periods, which double as it goes on."""

    takes = ("name",)

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self.period_ns = _FIRST_PERIOD_NS
        self.ranks = np.zeros(0, np.int64)
        self.first_ns = np.zeros(0, np.int64)  # by rank
        empty = MemoryCurve(*np.zeros((2, 0, _PERIODS), np.float32), *np.zeros((2, 0)))
        self.curves = {"host": empty, "device": empty}

    def add(self, rows: pa.Table) -> None:
        """Samples come with the steps."""

    def add_steps(self, places: Array, rows: SparseTable) -> None:
        if SAMPLED not in rows.arrays:
            return
        sampled = np.flatnonzero(rows[SAMPLED])
        if not len(sampled):
            return

        def column(name: str) -> Array:
            return np.asarray(rows[name].take(sampled), np.int64)

        times_ns = column("start_ns") + column("duration_ns")
        index = self._index_of(column("rank"), times_ns)
        ages_ns = (times_ns - self.first_ns[index]).clip(min=0)
        while ages_ns.max() >= _PERIODS * self.period_ns:
            self._double_periods()
        cells = index, ages_ns // self.period_ns

        host_bytes = column("resident_bytes") + column("workers_resident_bytes")
        pool = column("memory_used_bytes"), column("memory_limit_bytes")
        self.curves["host"].note(cells, host_bytes, *pool)
        # The allocator keeps what the job has freed, so NVML's figure rises late and in leaps.
        allocated = column("device_allocated_bytes")
        device_bytes = np.where(allocated > 0, allocated, column("device_memory_bytes"))
        pool = device_bytes, column("device_memory_limit_bytes")
        self.curves["device"].note(cells, device_bytes, *pool)

    def _index_of(self, ranks: Array, times_ns: Array) -> Array:
        """The row of each of these ranks. It adds those that are new."""
        new, firsts = np.unique(ranks, return_index=True)
        is_new = ~np.isin(new, self.ranks)
        if is_new.any():
            at = np.searchsorted(self.ranks, new[is_new])
            self.ranks = np.insert(self.ranks, at, new[is_new])
            self.first_ns = np.insert(self.first_ns, at, times_ns[firsts[is_new]])
            self.curves = {
                kind: MemoryCurve(*(np.insert(each, at, np.nan, axis=0) for each in curve))
                for kind, curve in self.curves.items()
            }
        return np.searchsorted(self.ranks, ranks)

    def _double_periods(self) -> None:
        self.period_ns *= 2
        for curve in self.curves.values():
            for floors in (curve.floors, curve.pool_floors):
                floors[:, : _PERIODS // 2] = np.fmin(floors[:, ::2], floors[:, 1::2])
                floors[:, _PERIODS // 2 :] = np.nan
