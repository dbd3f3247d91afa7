"""Writes slices with the `perfetto` package's builder. Prints the CPU seconds for each."""

import io
import time

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder

SPANS = 50_000

file = io.BytesIO()
builder = StreamingTraceProtoBuilder(file)
start = time.process_time()
for number in range(SPANS):
    for kind, offset_ns in ((TrackEvent.TYPE_SLICE_BEGIN, 0), (TrackEvent.TYPE_SLICE_END, 700)):
        packet = builder.create_packet()
        packet.timestamp = 18 * 10**17 + 1000 * number + offset_ns
        packet.trusted_packet_sequence_id = 1
        event = packet.track_event
        event.type = kind
        event.track_uuid = 1 + number % 8
        if not offset_ns:
            event.name = "layer7"
            event.categories.append("model")
            event.debug_annotations.add(name="step", int_value=number // 50)
        builder.write_packet(packet)
assert file.tell() > 50 * SPANS
print((time.process_time() - start) / SPANS)
