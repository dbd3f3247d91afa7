"""The counters that every step has, which are counted in its row instead of being passed on."""

from typing import Final

import numpy as np

from ticktrace_analysis.model.evidence import input_queues, losses
from ticktrace_analysis.model.spans import by_text
from ticktrace_analysis.summaries import resource_samples
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array


class Sample:
    """The bits of a span's `sample` column. A span that has any is a counter."""

    HOST_QUEUE: Final = 1
    DEVICE_QUEUE: Final = 2
    EMPTY: Final = 4
    FULL: Final = 8
    LOSS: Final = 16
    RESOURCE: Final = 32


_BY_QUEUE = {"host": Sample.HOST_QUEUE, "device": Sample.DEVICE_QUEUE}
_BY_NAME = {name: _BY_QUEUE[queue] for name, queue in input_queues.QUEUE_OF_COUNTER.items()}


def read(batch: Batch, counters: Array) -> Array:
    """The `Sample` bits of the counters at these positions. Most others have none."""
    events = batch.events
    values = events["value"].take(counters)
    names = events["name"].take(counters)
    samples = by_text(batch, names, lambda name: _BY_NAME.get(name, 0), np.uint8)
    queues = np.flatnonzero(samples)
    args = events["args"].take(counters[queues])
    samples[queues[values[queues] <= 0]] |= Sample.EMPTY
    samples[queues[values[queues] >= by_text(batch, args, input_queues.capacity, float)]] |= (
        Sample.FULL
    )

    is_loss = by_text(batch, names, losses.NAME.__eq__, bool)
    is_loss &= by_text(batch, events["category"].take(counters), losses.CATEGORY.__eq__, bool)
    samples[is_loss & np.isfinite(values)] = Sample.LOSS
    samples[resource_samples.read(batch, counters) > 0] = Sample.RESOURCE
    samples[events["step"].take(counters) < 0] = 0
    return samples


def count(samples: Array, cell: Array, cell_count: int) -> dict[str, Array]:
    """The columns of a step's row that count these samples, for each cell."""

    def count_with(bits: int) -> Array:
        return np.bincount(cell[samples & bits == bits], minlength=cell_count)

    columns = {"losses": count_with(Sample.LOSS)}
    for queue, bit in _BY_QUEUE.items():
        for name, state in (("samples", 0), ("empty", Sample.EMPTY), ("full", Sample.FULL)):
            columns[f"{queue}_queue_{name}"] = count_with(bit | state)
    return columns
