"""The samples that a simulated host's shipper takes of its CPU, memory, disk and network."""

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array, EventKind

CATEGORY = "host"
_USUAL_VALUES = {
    "cpu_busy_percent": 35,
    "cpu_iowait_percent": 0.5,
    "memory_used_bytes": 4e11,
    "memory_available_bytes": 6e11,
    "disk_read_bytes_per_second": 5e7,
    "disk_write_bytes_per_second": 1e6,
    "network_receive_bytes_per_second": 2e8,
    "network_send_bytes_per_second": 2e8,
}
_NOISE = 0.02


def host_samples(counts: Array, texts: StringTable, random: np.random.Generator) -> Array:
    """One sample of each counter, in a row for each host. Each has sent `counts` before."""
    events = np.zeros((len(counts), len(_USUAL_VALUES)), rows.RAW_EVENT)
    events["index"] = counts[:, None] + np.arange(len(_USUAL_VALUES), dtype=np.uint64)
    events["name"] = [texts(name) for name in _USUAL_VALUES]
    events["category"] = texts(CATEGORY)
    events["kind"] = EventKind.COUNTER
    events["step"] = rows.NO_STEP
    values = random.normal(1, _NOISE, events.shape) * list(_USUAL_VALUES.values())
    events["payload"] = values.view(np.uint64)
    return events
