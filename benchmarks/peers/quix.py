"""The pipeline on Quix Streams, with a message for each event. Prints the CPU seconds of one.

It converts `raw` to `timeline`, and writes that as Parquet and, if asked, into metrics. It drops no
repeats and diagnoses nothing.
"""

import json
import sys
import tempfile
import time
import uuid

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from prometheus_client import Counter, Histogram
from quixstreams import Application
from quixstreams.sinks import BatchingSink

EVENTS = 40_000
ANCHOR = {"tick": 10**17, "ns": 18 * 10**17, "rate_ns": 10**9, "rate_ticks": 2_600_000_011}
SPAN_SECONDS = Histogram("span_seconds", "", ["job", "name"])
STEPS = Counter("steps", "", ["job", "rank"])


class ParquetSink(BatchingSink):
    """Writes each batch as a Parquet file."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def write(self, batch):
        rows = pa.Table.from_pylist([item.value for item in batch])
        pq.write_table(rows, f"{self._folder}/{uuid.uuid4().hex}.parquet", compression="zstd")


def convert(event):
    """Returns an event with times in ns in the place of its ticks and its anchor."""
    anchor = event.pop("anchor")
    start, end = (
        anchor["ns"]
        + (event.pop(edge) - anchor["tick"]) * anchor["rate_ns"] // anchor["rate_ticks"]
        for edge in ("start", "end")
    )
    return event | {"start_ns": start, "duration_ns": end - start}


def observe(event):
    """Counts an event in the metrics."""
    SPAN_SECONDS.labels(event["job"], event["name"]).observe(event["duration_ns"] / 1e9)
    if event["name"] == "step":
        STEPS.labels(event["job"], event["rank"]).inc()


def run_stage(brokers, source_topic, build):
    """Runs the stage that `build(app, events)` defines, and returns its CPU seconds.

    They count from its first message on, so that starting and joining the group are left out.
    """
    app = Application(
        brokers, consumer_group=uuid.uuid4().hex, auto_offset_reset="earliest", loglevel=None
    )
    start = None

    def start_clock(_):
        nonlocal start
        if start is None:
            start = time.process_time()

    build(app, app.dataframe(app.topic(source_topic)).update(start_clock))
    app.run(count=EVENTS, collect=False)
    return time.process_time() - start


def produce_events(brokers, topic_name, ranks):
    """Sends the events, from each rank in turn."""
    app = Application(brokers, loglevel=None)
    topic = app.topic(topic_name)
    with app.get_producer() as producer:
        for number in range(EVENTS):
            index, rank = divmod(number, ranks)
            start = ANCHOR["tick"] + 1000 * number
            event = {
                "job": "bench",
                "host": f"host-{rank // 8}",
                "rank": rank,
                "index": index,
                "name": f"layer{number % 49}" if number % 50 else "step",
                "category": "model",
                "step": index // 50,
                "start": start,
                "end": start + number % 9973,
                "anchor": ANCHOR,
            }
            message = topic.serialize(key=str(rank), value=event)
            producer.produce(topic_name, message.value, message.key)


def measure(brokers, ranks, with_metrics):
    """Returns the CPU seconds that both stages together take for one event."""
    raw = uuid.uuid4().hex
    timeline = uuid.uuid4().hex
    produce_events(brokers, raw, ranks)
    with tempfile.TemporaryDirectory() as folder:

        def build_converter(app, events):
            events.apply(convert).to_topic(app.topic(timeline))

        def build_sink(app, events):
            if with_metrics:
                events = events.update(observe)
            events.sink(ParquetSink(folder))

        seconds = run_stage(brokers, raw, build_converter)
        seconds += run_stage(brokers, timeline, build_sink)
        assert pyarrow.dataset.dataset(folder).count_rows() == EVENTS
    return seconds / EVENTS


print(json.dumps(measure(sys.argv[1], ranks=int(sys.argv[2]), with_metrics="metrics" in sys.argv)))
