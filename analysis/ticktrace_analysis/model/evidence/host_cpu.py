"""How busy each host's CPU is, from the shipper's samples."""

from collections import deque

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import INT64_MAX, INT64_MIN, dictionary_codes, equals, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import MINDDATA_CATEGORY, Array, positions_by_key

BUSY_PERCENT = 80  # MindInsight's threshold for a CPU that is too busy
_MIN_SAMPLES_KEPT = 600


class HostCpu(EvidenceSource):
    """The counter `cpu_busy_percent` of each host."""

    takes = ("kind", "counter")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self._samples: dict[str, deque[tuple[int, float]]] = {}  # by host: Unix ns and percent

    def add(self, rows: pa.Table) -> None:
        is_load = equals(rows["name"], "cpu_busy_percent") & ~equals(
            rows["category"], MINDDATA_CATEGORY
        )
        loads = rows.filter(is_load)
        codes, hosts = dictionary_codes(loads["host"])
        times_ns = numbers(loads["start_ns"])
        percents = numbers(loads["value"])
        max_samples = max(self.max_steps, _MIN_SAMPLES_KEPT)
        for code, of_host in positions_by_key(codes).items():
            samples = self._samples.setdefault(hosts[code].as_py(), deque(maxlen=max_samples))
            samples += zip(times_ns[of_host].tolist(), percents[of_host], strict=True)

    def busy_percent(
        self, times: StepTimes, steps: Array | None = None, min_samples: int = 1
    ) -> dict[str, float]:
        """By host, the mean from the first to the last of these rows of `times`, or of all rows.

        Without any steps it is the mean of all samples.
        """
        since_ns = INT64_MIN
        until_ns = INT64_MAX
        if len(times):
            first, last = (0, -1) if steps is None else steps[[0, -1]]
            since_ns = int(times.starts_ns[first])
            until_ns = int(times.starts_ns[last]) + int(times.wall_ns[last])
        means = {}
        for host, samples in self._samples.items():
            during = [percent for ns, percent in samples if since_ns <= ns <= until_ns]
            if len(during) >= min_samples:
                means[host] = float(np.mean(during))
        return means
