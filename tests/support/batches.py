"""Hand-made batches, and a reader that turns batches back into plain values."""

import numpy as np

from ticktrace_processors.convert import convert
from ticktrace_schemas import codec, rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import KIND_NAMES, StreamState
from ticktrace_schemas.stage import Delivery

_TEXT = ("name", "category", "args", "key", "group")


def event(name="work", start=0, end=None, kind="span", **more):
    """One tick is one nanosecond."""
    payload = more.pop("payload", start if end is None else end)
    fields = {"name": name, "start": start, "payload": payload, "kind": KIND_NAMES.index(kind)}
    return {"step": -1, "tid": 1} | fields | more


def raw(*events, first=0, stream=1, job="job", **about):
    strings, tids = StringTable(), sorted({e["tid"] for e in events})
    table = np.zeros(len(events), rows.RAW_EVENT)
    for at, e in enumerate(events):
        values = {"index": first + at, "thread": tids.index(e["tid"])} | e
        values |= {column: strings(e.get(column, "")) for column in _TEXT}
        table[at] = rows.single_row(rows.RAW_EVENT, values)[0]
    threads = np.zeros(len(tids), rows.THREAD)
    threads["pid"], threads["tid"] = 100 + stream, tids
    threads["name"] = [strings(f"thread-{tid}") for tid in tids]
    report = {"id": stream, "state": StreamState.RUNNING, "events": first + len(events), "job": job}
    report |= {"pid": 100 + stream, "step": -1, "host": "host"} | about
    report = {k: strings(v) if isinstance(v, str) else v for k, v in report.items()}
    anchor = rows.single_row(rows.ANCHOR, {"rate_ns": 1, "rate_ticks": 1})
    return Batch(
        strings.table(), rows.single_row(rows.STREAM, report), threads, Columns.of(table), anchor
    )


def converted(*events, **about):
    return convert(raw(*events, **about))


def delivered(topic, message, offset=0, time_ms=0, partition=0, is_repeat=False):
    """As a step would get it, having been through the codec."""
    (value,) = codec.encode(topic, message)
    return Delivery(partition, offset, time_ms, codec.decode(topic, value), is_repeat)


def plain(batch):
    found = []
    for at in range(len(batch.events)):
        row = {column: batch.events[column][at].item() for column in batch.events.dtype.names}
        row |= {column: batch.strings[row[column]] for column in _TEXT}
        row["kind"] = KIND_NAMES[row["kind"]]
        for column in {"start_anchor", "end_anchor"} & row.keys():
            row[column] = batch.anchors[row[column]].tolist()
        for prefix in ("", "peer_"):
            if f"{prefix}thread" in row:
                thread = batch.threads[row[f"{prefix}thread"]]
                stream = batch.streams[thread["stream"]]
                row[f"{prefix}thread"] = batch.strings[thread["name"]]
                row[f"{prefix}stream"], row[f"{prefix}tid"] = int(stream["id"]), int(thread["tid"])
                row[f"{prefix}pid"], row[f"{prefix}rank"] = int(thread["pid"]), int(stream["rank"])
                row["job"], row[f"{prefix}process"] = (
                    batch.strings[stream["job"]],
                    batch.strings[thread["process_name"]],
                )
        found.append(row)
    return found
