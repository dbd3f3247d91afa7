"""Reads a folder's rings with the shipper's own reader and `convert`, without a log between."""

from tests.support.batches import plain
from ticktrace._shared import layout
from ticktrace_processors.convert import convert
from ticktrace_schemas.collectives import Collective, whole_arguments
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.status import reports
from ticktrace_shipper.anchors import TickCounter
from ticktrace_shipper.batching import to_batch
from ticktrace_shipper.ring_file import RingFile
from ticktrace_shipper.stream import RingStream


def open_streams(folder):
    rings = [RingFile(path) for path in folder.glob("*.ring")]
    return [RingStream(ring, TickCounter(ring.header[layout.CLOCK])) for ring in rings]


def ship(stream, acknowledge=True):
    """The stream's report and its events."""
    shipment = stream.read()
    batch = convert(to_batch([shipment]))
    if acknowledge:
        stream.acknowledge(shipment, 0)
    (report,) = reports(batch)
    events = plain(batch)
    for event in events:
        if event["flags"] & EventFlag.SHORT_ARGS:
            collective = Collective(event["group"], event["seq"], event["bytes"])
            event["args"] = whole_arguments(event["args"], collective)
            event["flags"] -= EventFlag.SHORT_ARGS
    return report, events


def ship_all(folder):
    return sorted(map(ship, open_streams(folder)), key=lambda shipped: shipped[0].started_ns)
