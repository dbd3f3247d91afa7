"""`raw` to `timeline` and `halves`: ticks become Unix nanoseconds. Holds no state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ticktrace_processors import routing
from ticktrace_processors.clock import to_ns
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Flush
from ticktrace_schemas.packing import Packed, unpack
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.step import Delivery, Output, Step
from ticktrace_schemas.topics import Topic


class Convert(Step):
    stage, topic = "convert", Topic.RAW

    def __init__(self, raw: int, halves: int, timeline: int) -> None:
        """The arguments are the topics' partition counts."""
        self._raw, self._halves, self._timeline = raw, halves, timeline

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        outputs: list[Output] = []
        if records := [d.message for d in deliveries if isinstance(d.message, Packed)]:
            batch = convert(unpack(records, rows.RAW_EVENT))
            kinds = batch.events["kind"]
            halves = np.flatnonzero((kinds == Kind.FLOW_START) | (kinds == Kind.FLOW_END))
            outputs += routing.to_timeline(batch, self._timeline)
            outputs += routing.to_halves(batch, halves, self._halves)
        for delivery in deliveries:
            if isinstance(delivery.message, Flush):
                flush = replace(delivery.message, part=delivery.partition, parts=self._raw)
                outputs += (Output(Topic.HALVES, n, flush) for n in range(self._halves))
        return outputs


def convert(raw: Batch) -> Batch:
    source, anchors = raw.events, raw.anchors
    kinds, payload = source["kind"].copy(), source["payload"].copy()
    if (kinds == Kind.FLOW).any():
        raise BadRecord("a raw batch has a paired flow")
    if not anchors["rate_ticks"].all():
        raise BadRecord("an anchor has a rate of zero ticks")
    origins = raw.streams["origin_ns"].take(raw.stream_rows())

    def times(ticks: Array, anchor: Array) -> Array:
        anchor = anchor.astype(np.intp)
        monotonic = anchors["monotonic_ns"].take(anchor)
        base = origins + monotonic
        if ((base ^ origins) & (base ^ monotonic) < 0).any():
            raise BadRecord("an anchor is outside the years 1678 to 2262")
        line = (anchors[column].take(anchor) for column in ("rate_ns", "rate_ticks"))
        return to_ns(ticks, anchors["tick"].take(anchor), base, *line)

    is_span, start_ticks = kinds == Kind.SPAN, source["start"].copy()
    start = times(start_ticks, source["start_anchor"])
    end = times(
        np.where(is_span, payload, start_ticks),
        np.where(is_span, source["end_anchor"], source["start_anchor"]),
    )

    events = np.empty(len(source), rows.EVENT)
    for column in ("index", "step", "thread", "name", "category", "args", "key", "kind", "flags"):
        events[column] = source[column]
    events["peer_thread"] = source["thread"]
    events["start_ns"] = start
    # A thread that moves to another core can read a counter that is a few ticks behind.
    events["duration_ns"] = np.maximum(end - start, 0)
    events["link"] = links = np.where(kinds == Kind.FLOW_END, payload, 0)
    if len(links) and links.max() >= 1 << 62:
        raise BadRecord("a flow end's number is out of range")
    has_value = (kinds == Kind.COUNTER) | (kinds == Kind.PROBE)
    events["value"] = np.where(has_value, payload.view(np.float64), 0.0)
    return Batch(raw.strings, raw.streams, raw.threads, events)
