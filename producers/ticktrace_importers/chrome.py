"""Imports one Chrome trace file as one stream."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_importers.chrome_events import ChromeEvents
from ticktrace_importers.json_stream import NotATrace, TraceReader
from ticktrace_importers.sources import Source
from ticktrace_importers.spool import ZERO_TICK, Edges, Rows
from ticktrace_importers.values import BadValue, to_ns, to_text, whole_number
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import State


@dataclass(frozen=True)
class Summary:
    rank: int
    events: int
    skipped: Counter[str]


def import_trace(
    source: Source,
    job: str,
    attempt: str,
    publish: Callable[[Batch], None],
    progress: Callable[[int], None] = lambda position: None,
) -> Summary:
    """Publishes the whole file, or raises BadInput having published nothing.

    A part of a faulty file would stay in the store beside the mended file, which is another stream.
    """
    name = str(source.path)
    with closing(Rows()) as spool, closing(Edges()) as edges:
        events = ChromeEvents(spool, edges)
        try:
            with source.path.open("rb") as file:
                reader = TraceReader(file, name, progress)
                for event in reader.events():
                    events.add(event)
        except (BadValue, RecursionError) as error:
            raise reader.error(str(error)) from None
        except OSError as error:
            raise BadInput(f"{name}: {error.strerror}") from None
        if events.skipped and not events.is_trace:
            raise NotATrace(f'{name}: not a Chrome trace: no entry has a "ph"')
        events.finish()
        try:
            stream = _describe(reader.fields, source, events)
        except BadValue as error:
            raise BadInput(f"{name}: {error}") from None
        identity = repr((job.encode(), attempt.encode(), stream["rank"])).encode()
        digest = hashlib.sha256(identity + reader.digest.digest()).digest()
        stream["id"] = int.from_bytes(digest[:8])
        text = {"job": job, "attempt": attempt, "host": to_text(reader.fields.get("host_name"))}
        for batch in _batches(spool, events, stream, text):
            publish(batch)
    return Summary(stream["rank"], spool.count, events.skipped)


def _describe(fields: dict[str, Any], source: Source, events: ChromeEvents) -> dict[str, int]:
    told = fields.get("distributedInfo")
    stream = {"rank": source.rank, "world_size": 0}
    for key in stream:
        if type(told) is dict and told.get(key) is not None:
            number = whole_number(told[key])
            if number is None or number >= 1 << 31:
                raise BadValue(f"distributedInfo.{key}", told[key], "a whole number")
            if number >= 0:  # Kineto writes -1 outside a process group.
                stream[key] = number
    base_ns = to_ns("baseTimeNanoseconds", fields.get("baseTimeNanoseconds") or 0, digits=0)
    seen_ns = base_ns + max(events.last_ns, 0)
    if seen_ns >= 1 << 63:
        raise BadValue("baseTimeNanoseconds", base_ns, "a time that ends before the year 2262")
    return stream | {
        "origin_ns": base_ns,
        "started_ns": time.time_ns(),
        "seen_ns": seen_ns,
        "step": rows.NO_STEP,
        "role": events.has_collectives or bool(events.steps.found),
        "imported": True,
    }


def _batches(
    spool: Rows, events: ChromeEvents, stream: dict[str, int], text: dict[str, str]
) -> Iterator[Batch]:
    anchor = rows.one(rows.ANCHOR, {"tick": ZERO_TICK, "rate_ns": 1, "rate_ticks": 1})
    for chunk, table in spool.chunks():
        strings = Strings(table)
        events.steps.assign(chunk)
        numbers, chunk["thread"] = np.unique(chunk["thread"], return_inverse=True)
        threads = events.threads.table(numbers.tolist(), strings)
        count = int(chunk["index"][-1]) + 1
        report = {
            "events": count,
            "state": State.FINISHED if count == spool.count else State.RUNNING,
        }
        named = {column: strings(value) for column, value in text.items()}
        row = rows.one(rows.STREAM, stream | report | named)
        yield Batch(strings.table(), row, threads, Columns.of(chunk), anchor)
