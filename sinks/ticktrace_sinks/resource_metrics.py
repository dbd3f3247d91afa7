"""The series of what one rank has used and waited for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import distinct
from ticktrace_schemas import metrics, resources
from ticktrace_schemas.metrics import Metric, Sample
from ticktrace_schemas.resources import Source, ThrottleReason
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable


class _Series(NamedTuple):
    metric: Metric
    label: str = ""  # the value of the one after the job and the rank
    scale: float = 1
    # With this source, it is served even at 0: `increase` would miss a series' first event.
    source: int = 0


_NS = 1e-9
_MHZ = 1e6
_BY_COLUMN = {
    "sampled_ns": _Series(metrics.RANK_SAMPLED, scale=_NS),
    "cpu_ns": _Series(metrics.RANK_CPU, "trainer", _NS),
    "workers_cpu_ns": _Series(metrics.RANK_CPU, "workers", _NS),
    "cpu_wait_ns": _Series(metrics.RANK_CPU_WAIT, "step_thread", _NS),
    "threads_cpu_wait_ns": _Series(metrics.RANK_CPU_WAIT, "trainer", _NS),
    "workers_cpu_wait_ns": _Series(metrics.RANK_CPU_WAIT, "workers", _NS),
    "throttled_ns": _Series(metrics.RANK_THROTTLED, scale=_NS),
    "throttled_periods": _Series(metrics.RANK_THROTTLED_PERIODS),
    "quota_periods": _Series(metrics.RANK_QUOTA_PERIODS),
    "cpu_pressure_ns": _Series(metrics.RANK_PRESSURE, "cpu", _NS),
    "io_pressure_ns": _Series(metrics.RANK_PRESSURE, "io", _NS),
    "memory_pressure_ns": _Series(metrics.RANK_PRESSURE, "memory", _NS),
    "major_faults": _Series(metrics.RANK_MAJOR_FAULTS, "trainer"),
    "workers_major_faults": _Series(metrics.RANK_MAJOR_FAULTS, "workers"),
    "refaults": _Series(metrics.RANK_REFAULTS),
    "disk_read_bytes": _Series(metrics.RANK_DISK_READ, "trainer"),
    "workers_disk_read_bytes": _Series(metrics.RANK_DISK_READ, "workers"),
    "disk_wait_ns": _Series(metrics.RANK_DISK_WAIT, "step_thread", _NS),
    "workers_disk_wait_ns": _Series(metrics.RANK_DISK_WAIT, "workers", _NS),
    "resident_bytes": _Series(metrics.RANK_RESIDENT, "trainer"),
    "workers_resident_bytes": _Series(metrics.RANK_RESIDENT, "workers"),
    "memory_used_bytes": _Series(metrics.RANK_MEMORY, "used"),
    "memory_limit_bytes": _Series(metrics.RANK_MEMORY, "limit"),
    "cpus": _Series(metrics.RANK_CPUS, "allowed"),
    "cpu_quota_millicores": _Series(metrics.RANK_CPUS, "quota", 1e-3),
    "threads": _Series(metrics.RANK_THREADS),
    "device_memory_bytes": _Series(metrics.RANK_DEVICE_MEMORY, "used"),
    "device_memory_limit_bytes": _Series(metrics.RANK_DEVICE_MEMORY, "limit"),
    "device_allocated_bytes": _Series(metrics.RANK_DEVICE_MEMORY, "allocated"),
    "device_clock_mhz": _Series(metrics.RANK_DEVICE_CLOCK, "current", _MHZ),
    "device_max_clock_mhz": _Series(metrics.RANK_DEVICE_CLOCK, "max", _MHZ),
    "device_temperature_celsius": _Series(metrics.RANK_DEVICE_TEMPERATURE),
    "device_ecc_corrected": _Series(metrics.RANK_DEVICE_ERRORS, "corrected", 1, Source.DEVICE),
    "device_ecc_uncorrected": _Series(metrics.RANK_DEVICE_ERRORS, "uncorrected", 1, Source.DEVICE),
    "device_xids": _Series(metrics.RANK_DEVICE_ERRORS, "xid", 1, Source.DEVICE),
    "device_last_xid": _Series(metrics.RANK_DEVICE_LAST_XID),
    "link_errors": _Series(metrics.RANK_LINK_ERRORS, source=Source.INFINIBAND),
    "link_congestion": _Series(metrics.RANK_LINK_CONGESTION, source=Source.INFINIBAND),
    "link_sent_bytes": _Series(metrics.RANK_LINK_BYTES, "sent"),
    "link_received_bytes": _Series(metrics.RANK_LINK_BYTES, "received"),
    "round_trip_ns": _Series(metrics.RANK_ROUND_TRIP, scale=_NS),
    "input_elements": _Series(metrics.RANK_INPUT_ELEMENTS),
    "loader_starts": _Series(metrics.RANK_LOADER_STARTS),
    "loader_start_ns": _Series(metrics.RANK_LOADER_START_SECONDS, scale=_NS),
}
_REASONS = {name.lower(): bit for name, bit in vars(ThrottleReason).items() if name.isupper()}
_IS_LEVEL = np.isin(resources.COLUMNS, resources.LEVELS)
_SAMPLED = resources.COLUMNS.index(resources.SAMPLED)


def by_rank(steps: SparseTable) -> Iterator[tuple[int, Array]]:
    """Each rank of these rows, with the sum or the last level of each of `resources.COLUMNS`."""
    if steps.arrays.keys().isdisjoint(resources.COLUMNS):
        return
    ranks, index = distinct(steps["rank"].astype(np.int64))
    sampled = np.flatnonzero(steps[resources.SAMPLED])
    last_sampled = np.full(len(ranks), -1)
    np.maximum.at(last_sampled, index[sampled], sampled)
    values = np.zeros((len(ranks), len(resources.COLUMNS)))
    for number, name in enumerate(resources.COLUMNS):
        if name in steps.arrays and _IS_LEVEL[number]:
            values[:, number] = steps[name].take(last_sampled) * (last_sampled >= 0)
        elif name in steps.arrays:
            values[:, number] = np.bincount(index, steps[name])
    yield from zip(ranks.tolist(), values, strict=True)


def combine(earlier: Array | None, later: Array) -> Array:
    """One rank's values over two stretches of its steps."""
    if earlier is None:
        return later.copy()
    return np.where(_IS_LEVEL, later, earlier + later) if later[_SAMPLED] else earlier + later


def samples(job: str, rank: int, values: Array) -> Iterator[Sample]:
    """A rank's series. Most that are 0 are left out."""
    by_column = dict(zip(resources.COLUMNS, values.tolist(), strict=True))
    labels = job, str(rank)
    for column, (metric, label, scale, source) in _BY_COLUMN.items():
        if by_column[column] or int(by_column["sources"]) & source:
            yield Sample(metric, (*labels, label) if label else labels, by_column[column] * scale)
    for reason, bit in _REASONS.items():
        if int(by_column["device_throttle_reasons"]) & bit:
            yield Sample(metrics.RANK_DEVICE_THROTTLED, (*labels, reason), 1)
