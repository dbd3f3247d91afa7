"""How full the input queues are when batches are taken. The thresholds are MindInsight's."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import dictionary_codes, map_texts, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_schemas.rows import Array, concat_rows

EMPTY_WARNING_SHARE = 0.3  # of the batches
EMPTY_CRITICAL_SHARE = 0.7

_QUEUES = ("host", "device")
_QUEUE_OF_COUNTER = {"prefetch queue": 0, "host queue": 0, "device queue": 1}
_MAX_SAMPLES = 2_000_000
_SAMPLE = np.dtype([("step", "i8"), ("rank", "i4"), ("queue", "u1"), ("empty", "?"), ("full", "?")])


class InputStage(StrEnum):
    """A stage of the input pipeline. The values are those of `evidence.stage`."""

    PROCESSING = "data processing"
    TRANSMISSION = "data transmission"
    TRAINER = "the trainer"


@dataclass(frozen=True)
class QueueStats:
    """How often a queue was empty or full when a batch was taken."""

    empty: int
    full: int
    total: int

    @property
    def empty_share(self) -> float:
        return self.empty / self.total


def slowest_stage(queues: dict[str, QueueStats]) -> InputStage:
    """The stage that is at fault if batches are late, by which queue runs empty."""
    host = queues.get("host")
    device = queues.get("device")
    if host and host.empty_share > EMPTY_WARNING_SHARE:
        return InputStage.PROCESSING
    if device and device.empty:
        return InputStage.TRANSMISSION
    return InputStage.TRAINER if host else InputStage.PROCESSING


class InputQueues(EvidenceSource):
    """The counters that give the length of the host's and the device's queue of batches."""

    takes = ("kind", "counter")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self._samples = [np.zeros(0, _SAMPLE)]
        self._first_kept_step = 0

    def add(self, rows: pa.Table) -> None:
        queue = map_texts(rows["name"], lambda name: _QUEUE_OF_COUNTER.get(name, -1), int)
        rows = rows.filter(queue >= 0)
        if not len(rows):
            return
        lengths = numbers(rows["value"])
        samples = np.zeros(len(rows), _SAMPLE)
        samples["step"] = numbers(rows["step"])
        samples["rank"] = numbers(rows["rank"])
        samples["queue"] = queue[queue >= 0]
        samples["empty"] = lengths <= 0
        samples["full"] = lengths >= _capacities(rows["args"])
        self._samples.append(samples)

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        is_too_many = sum(map(len, self._samples)) > _MAX_SAMPLES
        if first_kept_step == self._first_kept_step and not is_too_many:
            return
        self._first_kept_step = first_kept_step
        samples = concat_rows(self._samples)
        is_kept = (samples["step"] >= first_kept_step) | (samples["step"] < 0)
        self._samples = [samples[is_kept][-_MAX_SAMPLES:]]

    @property
    def ranks(self) -> list[int]:
        """The ranks that have a queue."""
        return list(np.unique(self._all_samples()["rank"]).tolist())

    def stats(self, ranks: Array | list[int], steps: Array | None = None) -> dict[str, QueueStats]:
        """The queues "host" and "device" of these ranks, in the steps with these places or all."""
        samples = self._all_samples()
        samples = samples[np.isin(samples["rank"], ranks)]
        if steps is not None:
            samples = samples[np.isin(samples["step"], steps) | (samples["step"] < 0)]
        stats = {}
        for index, name in enumerate(_QUEUES):
            of_queue = samples[samples["queue"] == index]
            if len(of_queue):
                empty = int(of_queue["empty"].sum())
                full = int(of_queue["full"].sum())
                stats[name] = QueueStats(empty, full, len(of_queue))
        return stats

    def _all_samples(self) -> Array:
        if len(self._samples) > 1:
            self._samples = [concat_rows(self._samples)]
        return self._samples[0]


def _capacities(args: pa.ChunkedArray) -> Array:
    """Each row's argument `capacity`, or infinity."""
    codes, texts = dictionary_codes(args)
    matches = pc.extract_regex(texts, r'"capacity":\s*(?P<capacity>\d{1,18})')
    capacities = pc.fill_null(pc.struct_field(matches, "capacity"), "inf").cast(pa.float64())
    return np.asarray(capacities)[codes]
