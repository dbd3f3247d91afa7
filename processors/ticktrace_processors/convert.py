"""`raw` to `timeline` and `halves`: ticks become Unix nanoseconds. Holds no state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ticktrace_processors import routing
from ticktrace_processors.clock import to_unix_ns
from ticktrace_schemas import collectives, rows
from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.codec import MAX_BATCH_BYTES
from ticktrace_schemas.columns import row_count
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Barrier, Flush
from ticktrace_schemas.packing import PackedBatch, unpack
from ticktrace_schemas.rows import EventKind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic

_MAX_ASSUMED_SPREAD = 8  # partitions; this bounds how much is converted at once


class Convert(Stage):
    """Converts raw batches for `timeline`, and sends the halves of flows to `halves` as well."""

    name = "convert"
    topic = Topic.RAW

    def __init__(
        self, raw_partitions: int, halves_partitions: int, timeline_partitions: int
    ) -> None:
        self._raw_partitions = raw_partitions
        self._halves_partitions = halves_partitions
        self._timeline_partitions = timeline_partitions

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """Converts the batches, and passes the barriers on behind them."""
        outputs: list[Output] = []
        records = [
            delivery.message for delivery in deliveries if isinstance(delivery.message, PackedBatch)
        ]
        halves: list[Batch] = []
        # Records are converted together while each partition's share still fits in one record.
        for chunk in in_chunks(records, self._bytes_per_partition, MAX_BATCH_BYTES):
            batch = convert(unpack(chunk, rows.RAW_EVENT))
            if len(chunk) > 1:
                batch = batch.with_distinct_strings()
            outputs += routing.to_timeline(batch, self._timeline_partitions)
            halves += _halves_of(batch)
        if halves:  # They go together, since a record costs `pair` as much as hundreds of halves.
            outputs += routing.to_halves(concat(halves), self._halves_partitions)
        for delivery in deliveries:
            if isinstance(delivery.message, Barrier):
                outputs += self._forward(delivery.message, delivery.partition)
        return outputs

    def _bytes_per_partition(self, record: PackedBatch) -> int:
        """Estimates how much of a record goes to one partition of `timeline`."""
        stream_count = len(record.streams) // rows.REPORT.itemsize
        size = len(record.strings) + len(record.threads)
        size += stream_count * rows.STREAM.itemsize
        size += row_count(record.events) * rows.EVENT.itemsize
        spread = min(stream_count, self._timeline_partitions, _MAX_ASSUMED_SPREAD)
        return size // max(spread, 1)

    def _forward(self, barrier: Barrier, from_partition: int) -> list[Output]:
        """Passes a flush on to every partition of `halves`, and a sweep to the one that sent it."""
        barrier = replace(barrier, part=from_partition, parts=self._raw_partitions)
        partitions = range(self._halves_partitions)
        if isinstance(barrier, Flush):
            return [Output(Topic.HALVES, partition, barrier) for partition in partitions]
        if barrier.partition not in partitions:
            raise BadRecord(f"a sweep is for partition {barrier.partition}, which halves lacks")
        return [Output(Topic.HALVES, barrier.partition, barrier)]


def _halves_of(batch: Batch) -> list[Batch]:
    """Returns a batch of the starts and ends of flows, if there are any."""
    kinds = batch.events["kind"]
    positions = np.flatnonzero((kinds == EventKind.FLOW_START) | (kinds == EventKind.FLOW_END))
    return [batch.select(positions)] if len(positions) else []


def convert(raw: Batch) -> Batch:
    """Turns a batch of RAW_EVENT, in ticks, into a batch of EVENT, in Unix nanoseconds.

    Raises BadRecord if its events or anchors make no sense.
    """
    raw_events = raw.events
    anchors = raw.anchors
    kinds = raw_events["kind"]
    payloads = raw_events["payload"]  # What a payload is depends on the event's kind.
    if (kinds == EventKind.FLOW).any():
        raise BadRecord("a raw batch has a paired flow")
    if not anchors["rate_ticks"].all():
        raise BadRecord("an anchor has a rate of zero ticks")
    origins_ns = raw.per_event(raw.streams["origin_ns"])

    is_span = kinds == EventKind.SPAN
    start_ns = to_unix_ns(raw_events["start"], anchors, raw_events["start_anchor"], origins_ns)
    end_ticks = np.where(is_span, payloads, raw_events["start"])
    end_anchors = np.where(is_span, raw_events["end_anchor"], raw_events["start_anchor"])
    end_ns = to_unix_ns(end_ticks, anchors, end_anchors, origins_ns)

    # Multiplying by a mask zeroes the other rows, and is quicker than `np.where`.
    is_flow_end = kinds == EventKind.FLOW_END
    has_value = (kinds == EventKind.COUNTER) | (kinds == EventKind.PROBE)
    links = payloads * is_flow_end
    values = (payloads * has_value).view(np.float64)
    if len(links) and links.max() > rows.MAX_INDEX:
        raise BadRecord("a flow end's number is out of range")

    events = raw_events.replace(
        rows.EVENT,
        start_ns=start_ns,
        # A thread that moves to another core can read a counter that is a few ticks behind.
        duration_ns=np.maximum(end_ns - start_ns, 0),
        value=values,
        link=links,
        peer_thread=raw_events["thread"],
    )
    return collectives.with_columns(Batch(raw.strings, raw.streams, raw.threads, events))
