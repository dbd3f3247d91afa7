"""Reads the host's CPU, memory, disk and network use."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

_Values = dict[str, float]


class HostSample(NamedTuple):
    """One value of one of the host's counters."""

    monotonic_ns: int
    name: str
    value: float


class HostMeter:
    """Samples one group of the host's figures, as counters named `GROUP_FIGURE_UNIT`."""

    def __init__(self, group: str, unit: str, read: Callable[[], _Values]) -> None:
        self.sampled_ns = 0  # by the monotonic clock; 0 before the first sample
        self._group = group
        self._unit = unit
        self._read = read
        self._last_reading: _Values = {}

    def sample(self) -> list[HostSample]:
        """Returns the group's figures. Rates and shares are those since the last call."""
        now_ns = time.monotonic_ns()
        elapsed_seconds = (now_ns - self.sampled_ns) / 1e9
        self.sampled_ns = now_ns
        with suppress(OSError, NotImplementedError, ValueError):  # A sandbox may hide the file.
            reading = self._read()
            values = self._in_unit(reading, elapsed_seconds)
            self._last_reading = reading
            return [
                HostSample(now_ns, f"{self._group}_{name}_{self._unit}", value)
                for name, value in values.items()
            ]
        return []

    def _in_unit(self, reading: _Values, elapsed_seconds: float) -> _Values:
        if self._unit == "bytes":
            return reading
        last = self._last_reading
        growth = {
            name: max(value - last[name], 0) for name, value in reading.items() if name in last
        }
        if self._unit == "bytes_per_second":
            return {name: amount / elapsed_seconds for name, amount in growth.items()}
        total = growth.pop("total", 0)
        if not total:
            return {}
        return {name: min(100 * part / total, 100) for name, part in growth.items()}


def new_meters() -> list[HostMeter]:
    """Returns a meter for each group, in the order of `layout.HOST_SAMPLES`."""
    return [
        HostMeter("cpu", "percent", _read_cpu),
        HostMeter("memory", "bytes", _read_memory),
        HostMeter("disk", "bytes_per_second", _read_disk),
        HostMeter("network", "bytes_per_second", _read_network),
    ]


def _read_cpu() -> _Values:
    times = psutil.cpu_times()._asdict()
    # Linux counts the time of guests in the user time as well.
    total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)
    iowait = times.get("iowait", 0)
    return {"total": total, "busy": total - times["idle"] - iowait, "iowait": iowait}


def _read_memory() -> _Values:
    memory = psutil.virtual_memory()
    return {"used": memory.total - memory.available, "available": memory.available}


def _read_disk() -> _Values:
    counters = psutil.disk_io_counters(nowrap=False)
    return {"read": counters.read_bytes, "write": counters.write_bytes} if counters else {}


def _read_network() -> _Values:
    by_interface = psutil.net_io_counters(pernic=True, nowrap=False)
    external = [counters for name, counters in by_interface.items() if name != "lo"]
    return {
        "receive": sum(counters.bytes_recv for counters in external),
        "send": sum(counters.bytes_sent for counters in external),
    }
