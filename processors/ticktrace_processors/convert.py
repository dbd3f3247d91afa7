"""`raw` to `timeline` and `halves`: ticks become Unix nanoseconds. Holds no state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ticktrace_processors import routing
from ticktrace_processors.clock import to_ns
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, in_chunks, look_up
from ticktrace_schemas.codec import MAX_BATCH_BYTES
from ticktrace_schemas.columns import row_count
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Barrier, Flush
from ticktrace_schemas.packing import Packed, unpack
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic


class Convert(Stage):
    stage, topic = "convert", Topic.RAW

    def __init__(self, raw: int, halves: int, timeline: int) -> None:
        """The arguments are the topics' partition counts."""
        self._raw, self._halves, self._timeline = raw, halves, timeline

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        outputs: list[Output] = []
        packed = [d.message for d in deliveries if isinstance(d.message, Packed)]
        for records in in_chunks(packed, self._share, MAX_BATCH_BYTES):
            batch = convert(unpack(records, rows.RAW_EVENT))
            batch = batch.with_distinct_strings() if len(records) > 1 else batch
            kinds = batch.events["kind"]
            halves = np.flatnonzero((kinds == Kind.FLOW_START) | (kinds == Kind.FLOW_END))
            outputs += routing.to_timeline(batch, self._timeline)
            outputs += routing.to_halves(batch, halves, self._halves)
        for delivery in deliveries:
            if isinstance(delivery.message, Barrier):
                barrier = replace(delivery.message, part=delivery.partition, parts=self._raw)
                outputs += (Output(Topic.HALVES, n, barrier) for n in self._targets(barrier))
        return outputs

    def _share(self, record: Packed) -> int:
        """What one partition gets of it. Records are converted together while that fits."""
        streams = len(record.streams) // rows.REPORT.itemsize
        size = len(record.strings) + streams * rows.STREAM.itemsize + len(record.threads)
        size += row_count(record.events) * rows.EVENT.itemsize
        return size // max(min(streams, self._timeline, 8), 1)

    def _targets(self, barrier: Barrier) -> Sequence[int]:
        if isinstance(barrier, Flush):
            return range(self._halves)
        if not 0 <= barrier.partition < self._halves:
            raise BadRecord(f"a sweep is for partition {barrier.partition}, which halves lacks")
        return [barrier.partition]


def convert(raw: Batch) -> Batch:
    source, anchors = raw.events, raw.anchors
    kinds, payload = source["kind"], source["payload"]
    if (kinds == Kind.FLOW).any():
        raise BadRecord("a raw batch has a paired flow")
    if not anchors["rate_ticks"].all():
        raise BadRecord("an anchor has a rate of zero ticks")
    origins = raw.for_each_event(raw.streams["origin_ns"])

    def times(ticks: Array, anchor: Array) -> Array:
        tick, rate_ns, rate_ticks, monotonic = (
            look_up(anchors[column], anchor)
            for column in ("tick", "rate_ns", "rate_ticks", "monotonic_ns")
        )
        if rows.sum_overflows(origins, monotonic):
            raise BadRecord("an anchor is outside the years 1678 to 2262")
        return to_ns(ticks, tick, origins + monotonic, rate_ns, rate_ticks)

    is_span = kinds == Kind.SPAN
    start = times(source["start"], source["start_anchor"])
    end = times(
        np.where(is_span, payload, source["start"]),
        np.where(is_span, source["end_anchor"], source["start_anchor"]),
    )
    links = payload * (kinds == Kind.FLOW_END)
    if len(links) and links.max() >= 1 << 62:
        raise BadRecord("a flow end's number is out of range")
    events = source.replace(
        rows.EVENT,
        start_ns=start,
        # A thread that moves to another core can read a counter that is a few ticks behind.
        duration_ns=np.maximum(end - start, 0),
        value=(payload * ((kinds == Kind.COUNTER) | (kinds == Kind.PROBE))).view(np.float64),
        link=links,
        peer_thread=source["thread"],
    )
    return Batch(raw.strings, raw.streams, raw.threads, events)
