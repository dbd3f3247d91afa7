"""How full the input queues are when batches are taken. The thresholds are MindInsight's."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf

import msgspec
import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import equals, map_texts, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array, concat_rows

EMPTY_WARNING_SHARE = 0.3  # of the batches
EMPTY_CRITICAL_SHARE = 0.7

_QUEUES = ("host", "device")
QUEUE_OF_COUNTER = {"prefetch queue": "host", "host queue": "host", "device queue": "device"}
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


class _Arguments(msgspec.Struct):
    capacity: float = inf


def capacity(args: str) -> float:
    """A queue's capacity, by its counter's arguments; or infinity."""
    try:
        return msgspec.json.decode(args, type=_Arguments).capacity
    except (msgspec.DecodeError, RecursionError):
        return inf


class QueueSamples(EvidenceSource):
    """The lengths of the host's and the device's queue of batches that no step has counted."""

    takes = ("name", *QUEUE_OF_COUNTER)

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self._samples = [np.zeros(0, _SAMPLE)]
        self._first_kept_step = 0

    def add(self, rows: pa.Table) -> None:
        rows = rows.filter(equals(rows["kind"], "counter"))
        if not len(rows):
            return
        lengths = numbers(rows["value"])
        samples = np.zeros(len(rows), _SAMPLE)
        samples["step"] = numbers(rows["step"])
        samples["rank"] = numbers(rows["rank"])
        samples["queue"] = map_texts(
            rows["name"], lambda name: QUEUE_OF_COUNTER.get(name) == "device"
        )
        samples["empty"] = lengths <= 0
        samples["full"] = lengths >= map_texts(rows["args"], capacity, float)
        self._samples.append(samples)

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        is_too_many = sum(map(len, self._samples)) > _MAX_SAMPLES
        if first_kept_step == self._first_kept_step and not is_too_many:
            return
        self._first_kept_step = first_kept_step
        samples = concat_rows(self._samples)
        is_kept = (samples["step"] >= first_kept_step) | (samples["step"] < 0)
        self._samples = [samples[is_kept][-_MAX_SAMPLES:]]

    def all(self) -> Array:
        """The samples that are kept."""
        if len(self._samples) > 1:
            self._samples = [concat_rows(self._samples)]
        return self._samples[0]


class InputQueues:
    """What the steps' summaries and the other samples say together."""

    def __init__(self, times: StepTimes, samples: QueueSamples) -> None:
        self._times = times
        self._samples = samples.all()

    @property
    def ranks(self) -> list[int]:
        """The ranks that have a queue."""
        counts = self._times.total([f"{name}_queue_samples" for name in _QUEUES])
        in_steps = self._times.ranks[(counts > 0).any(axis=0)]
        return list(np.union1d(in_steps, self._samples["rank"]).tolist())

    def stats(self, ranks: Array | list[int], steps: Array | None = None) -> dict[str, QueueStats]:
        """The queues "host" and "device" of these ranks, in the steps with these places or all."""
        times = self._times
        samples = self._samples[np.isin(self._samples["rank"], ranks)]
        rows: Array | slice = slice(None)
        if steps is not None:
            samples = samples[np.isin(samples["step"], steps) | (samples["step"] < 0)]
            rows = np.isin(times.steps, steps)
        has_rank = np.isin(times.ranks, ranks)

        def in_steps(key: str) -> int:
            if key not in times.layers:
                return 0
            return int(np.nansum(times[key][rows].compress(has_rank, axis=1), dtype=np.float64))

        stats = {}
        for index, name in enumerate(_QUEUES):
            others = samples[samples["queue"] == index]
            total = in_steps(f"{name}_queue_samples") + len(others)
            if total:
                empty = in_steps(f"{name}_queue_empty") + int(others["empty"].sum())
                full = in_steps(f"{name}_queue_full") + int(others["full"].sum())
                stats[name] = QueueStats(empty, full, total)
        return stats
