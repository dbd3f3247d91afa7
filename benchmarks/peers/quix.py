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
SPANS, STEPS = Histogram("span_seconds", "", ["job", "name"]), Counter("steps", "", ["job", "rank"])


class Parquet(BatchingSink):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def write(self, batch):
        rows = pa.Table.from_pylist([item.value for item in batch])
        pq.write_table(rows, f"{self._folder}/{uuid.uuid4().hex}.parquet", compression="zstd")


def convert(event):
    anchor = event.pop("anchor")
    start, end = (
        anchor["ns"]
        + (event.pop(edge) - anchor["tick"]) * anchor["rate_ns"] // anchor["rate_ticks"]
        for edge in ("start", "end")
    )
    return event | {"start_ns": start, "duration_ns": end - start}


def observe(event):
    SPANS.labels(event["job"], event["name"]).observe(event["duration_ns"] / 1e9)
    if event["name"] == "step":
        STEPS.labels(event["job"], event["rank"]).inc()


def stage(brokers, source, build):
    """From its first message on, so that starting and joining the group are not counted."""
    app = Application(
        brokers, consumer_group=uuid.uuid4().hex, auto_offset_reset="earliest", loglevel=None
    )
    began = []
    build(
        app,
        app.dataframe(app.topic(source)).update(
            lambda _: began or began.append(time.process_time())
        ),
    )
    app.run(count=EVENTS, collect=False)
    return time.process_time() - began[0]


def measure(brokers, ranks, with_metrics):
    raw, timeline, app = uuid.uuid4().hex, uuid.uuid4().hex, Application(brokers, loglevel=None)
    topic = app.topic(raw)
    with app.get_producer() as producer:
        for number in range(EVENTS):
            (index, rank), start = divmod(number, ranks), ANCHOR["tick"] + 1000 * number
            event = {"job": "bench", "host": f"host-{rank // 8}", "rank": rank, "index": index}
            event |= {"name": f"layer{number % 49}" if number % 50 else "step", "category": "model"}
            event |= {"step": index // 50, "start": start, "end": start + number % 9973}
            message = topic.serialize(key=str(rank), value=event | {"anchor": ANCHOR})
            producer.produce(raw, message.value, message.key)
    with tempfile.TemporaryDirectory() as folder:

        def store(app, events):
            (events.update(observe) if with_metrics else events).sink(Parquet(folder))

        seconds = stage(brokers, raw, lambda app, e: e.apply(convert).to_topic(app.topic(timeline)))
        seconds += stage(brokers, timeline, store)
        assert pyarrow.dataset.dataset(folder).count_rows() == EVENTS
    return seconds / EVENTS


print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), "metrics" in sys.argv)))
