"""The part of a job that an export asks for."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_store.reader import JobReader, Query


@dataclass(frozen=True)
class Patterns:
    """Names, in which `*` stands for any text. None at all match everything."""

    threads: list[str]
    names: list[str]


def read(reader: JobReader, query: Query) -> pa.Table:
    rows = reader.read(query)
    if query.steps and len(rows):
        rows = pa.concat_tables([rows, _of_workers(reader, query, rows)]).unify_dictionaries()
    return rows


def narrow(rows: pa.Table, patterns: Patterns) -> pa.Table:
    """The matching events, and the flows whose two halves are both among them."""
    if patterns.names:
        rows = rows.filter(_matches(rows["name"], patterns.names))
    if patterns.threads:
        tids = pc.is_in(pc.cast(rows["tid"], pa.string()), pa.array(patterns.threads))
        rows = rows.filter(_matches(rows["thread"], patterns.threads) | tids.to_numpy())
    return _without_loose_flows(rows)


def _of_workers(reader: JobReader, query: Query, rows: pa.Table) -> pa.Table:
    """Loaders and hosts have no steps, so they are taken by time."""
    stepping = set(pc.unique(rows["stream"]).to_pylist())
    workers = [
        s for s in query.streams if s.role in ("worker", "host") and s.stream not in stepping
    ]
    first = pc.min(rows["start_ns"]).as_py()
    last = pc.max(pc.add(rows["start_ns"], rows["duration_ns"])).as_py()
    during = replace(
        query,
        streams=workers,
        steps=[],
        since_ns=max(first, query.since_ns),
        until_ns=min(last, query.until_ns),
    )
    return reader.read(during).filter(pc.field("step").is_null())


def _matches(column: pa.ChunkedArray, patterns: list[str]) -> Array:
    regex = re.compile("|".join(re.escape(p).replace(r"\*", ".*") for p in patterns), re.DOTALL)
    wanted = [text for text in pc.unique(column).to_pylist() if regex.fullmatch(text)]
    return np.asarray(pc.is_in(column, pa.array(wanted, pa.string())))


def _without_loose_flows(rows: pa.Table) -> pa.Table:
    def pairs(kind: str, stream: str, index: str) -> list[tuple[str, int]]:
        found = rows.select(["kind", stream, index]).filter(pc.field("kind") == kind)
        streams = found[stream].cast(pa.string()).to_pylist()
        return list(zip(streams, found[index].to_pylist(), strict=True))

    starts = set(pairs("flow_start", "stream", "index"))
    ends = set(pairs("flow_end", "stream", "flow_index"))
    flows = zip(
        pairs("flow", "peer_stream", "peer_index"), pairs("flow", "stream", "index"), strict=True
    )
    is_flow = np.asarray(pc.is_in(rows["kind"], pa.array(["flow"])), bool)
    keep = ~is_flow
    keep[is_flow] = [start in starts and end in ends for start, end in flows]
    return rows.filter(keep)
