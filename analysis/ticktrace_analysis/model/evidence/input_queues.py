"""What feeds a job: how full its input queues are, and how busy its hosts' CPUs."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import coded, mapped, numbers
from ticktrace_schemas.rows import MINDDATA, Array, groups, join

QUEUES = ("host", "device")
_COUNTERS = {"prefetch queue": 0, "host queue": 0, "device queue": 1}
_CPU = "cpu_busy_percent"
_SAMPLE = np.dtype([("step", "i8"), ("rank", "i4"), ("queue", "u1"), ("empty", "?"), ("full", "?")])


@dataclass(frozen=True)
class QueueStats:
    """How many batches found it so."""

    empty: int
    full: int
    total: int

    @property
    def empty_share(self) -> float:
        return self.empty / self.total


class Supply:
    def __init__(self, most_steps: int) -> None:
        self._samples = [np.zeros(0, _SAMPLE)]
        self._cpu: dict[str, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=most_steps)
        )

    def add(self, counters: pa.Table) -> None:
        is_hosts = ~mapped(counters["category"], MINDDATA.__eq__)
        cpu = counters.filter(mapped(counters["name"], _CPU.__eq__) & is_hosts)
        codes, hosts = coded(cpu["host"])
        times, values = numbers(cpu["start_ns"]), numbers(cpu["value"])
        for code, at in groups(codes).items():
            self._cpu[hosts[code].as_py()] += zip(times[at].tolist(), values[at], strict=True)

        queue = mapped(counters["name"], lambda name: _COUNTERS.get(name, -1), int)
        if len(rows := counters.filter(queue >= 0)):
            codes, args = coded(rows["args"])
            found = pc.extract_regex(args, r'"capacity":\s*(?P<found>\d{1,18})')
            capacity = pc.fill_null(pc.struct_field(found, "found"), "inf").cast(pa.float64())
            samples, sizes = np.zeros(len(rows), _SAMPLE), numbers(rows["value"])
            samples["step"], samples["rank"] = numbers(rows["step"]), numbers(rows["rank"])
            samples["queue"], samples["empty"] = queue[queue >= 0], sizes <= 0
            samples["full"] = sizes >= np.asarray(capacity)[codes]
            self._samples.append(samples)

    def keep(self, first_step: int, most: int) -> None:
        samples = join(self._samples)
        self._samples = [samples[(samples["step"] >= first_step) | (samples["step"] < 0)][-most:]]

    @property
    def ranks(self) -> list[int]:
        """Those that have a queue."""
        return list(np.unique(join(self._samples)["rank"]).tolist())

    def queues(self, ranks: Array | list[int], steps: Array | None = None) -> dict[str, QueueStats]:
        samples = join(self._samples)
        samples = samples[np.isin(samples["rank"], ranks)]
        if steps is not None:
            samples = samples[np.isin(samples["step"], steps) | (samples["step"] < 0)]
        return {
            name: QueueStats(int(own["empty"].sum()), int(own["full"].sum()), len(own))
            for number, name in enumerate(QUEUES)
            if len(own := samples[samples["queue"] == number])
        }

    def cpu(self, since_ns: int, until_ns: int, least_samples: int = 1) -> dict[str, float]:
        """Each host's mean, in percent."""
        during = {
            host: [value for ns, value in samples if since_ns <= ns <= until_ns]
            for host, samples in self._cpu.items()
        }
        return {h: float(np.mean(v)) for h, v in during.items() if len(v) >= least_samples}
