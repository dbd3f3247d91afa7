"""How busy each host's CPU is, from the shipper's samples."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import INT64_MAX, INT64_MIN, equals, map_texts, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import MINDDATA_CATEGORY, Array, concat_rows

BUSY_PERCENT = 80  # MindInsight's threshold for a CPU that is too busy
_MIN_SAMPLES_KEPT = 600  # of each host
_SAMPLES_PER_STEP = 10
_MAX_SAMPLES_KEPT = 1_000_000  # of all hosts, unless that is too few for each
_SAMPLE = np.dtype([("ns", "i8"), ("percent", "f8"), ("host", "i8")])


class HostCpu(EvidenceSource):
    """The counter `cpu_busy_percent` of each host."""

    takes = ("name", "cpu_busy_percent")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self._hosts: dict[str, int] = {}  # their numbers
        self._samples = [np.zeros(0, _SAMPLE)]

    def add(self, rows: pa.Table) -> None:
        is_of_pipeline = equals(rows["category"], MINDDATA_CATEGORY)
        loads = rows.filter(equals(rows["kind"], "counter") & ~is_of_pipeline)
        samples = np.zeros(len(loads), _SAMPLE)
        samples["ns"] = numbers(loads["start_ns"])
        samples["percent"] = numbers(loads["value"])
        hosts = self._hosts
        samples["host"] = map_texts(
            loads["host"], lambda host: hosts.setdefault(host, len(hosts)), int
        )
        self._samples.append(samples)

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        for_steps = min(_SAMPLES_PER_STEP * self.max_steps * len(self._hosts), _MAX_SAMPLES_KEPT)
        room = max(for_steps, _MIN_SAMPLES_KEPT * len(self._hosts))
        if len(self._samples) > _MIN_SAMPLES_KEPT or sum(map(len, self._samples)) > 2 * room:
            self._samples = [concat_rows(self._samples)[-room:]]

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
        self._samples = [concat_rows(self._samples)]
        (samples,) = self._samples
        samples = samples.compress((samples["ns"] >= since_ns) & (samples["ns"] <= until_ns))
        counts = np.bincount(samples["host"], minlength=len(self._hosts)).tolist()
        sums = np.bincount(samples["host"], samples["percent"], len(self._hosts)).tolist()
        by_host = zip(self._hosts, sums, counts, strict=True)
        return {host: total / count for host, total, count in by_host if count >= min_samples}
