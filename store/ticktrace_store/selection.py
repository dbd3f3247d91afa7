"""Selects the part of a job that an export asks for."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_store.reader import JobReader, Query


@dataclass(frozen=True)
class NamePatterns:
    """Which threads and event names to keep. `*` stands for any text; an empty list keeps all."""

    threads: list[str]  # a pattern for the thread's name, or its exact tid
    names: list[str]


def read(reader: JobReader, query: Query) -> pa.Table:
    """Reads the matching rows. A choice of steps also brings what loaders and hosts did then."""
    rows = reader.read(query)
    if query.steps and len(rows):
        background_rows = _read_background_rows(reader, query, rows)
        rows = pa.concat_tables([rows, background_rows]).unify_dictionaries()
    return rows


def filter_by_patterns(rows: pa.Table, patterns: NamePatterns) -> pa.Table:
    """Keeps the events that match, and the flows whose two halves are both among them."""
    if patterns.names:
        rows = rows.filter(matches(rows["name"], patterns.names))
    if patterns.threads:
        tid_matches = pc.is_in(pc.cast(rows["tid"], pa.string()), pa.array(patterns.threads))
        rows = rows.filter(matches(rows["thread"], patterns.threads) | tid_matches.to_numpy())
    return _without_dangling_flows(rows)


def _read_background_rows(reader: JobReader, query: Query, step_rows: pa.Table) -> pa.Table:
    """Reads the events of loaders and hosts, which have no steps, by the time of `step_rows`."""
    streams_with_steps = set(pc.unique(step_rows["stream"]).to_pylist())
    background_streams = [
        status
        for status in query.streams
        if status.role in ("worker", "host") and status.stream not in streams_with_steps
    ]
    start_ns = pc.min(step_rows["start_ns"]).as_py()
    end_ns = pc.max(pc.add(step_rows["start_ns"], step_rows["duration_ns"])).as_py()
    by_time = replace(
        query,
        streams=background_streams,
        steps=[],
        since_ns=max(start_ns, query.since_ns),
        until_ns=min(end_ns, query.until_ns),
    )
    return reader.read(by_time).filter(pc.field("step").is_null())


def matches(column: pa.ChunkedArray, patterns: list[str]) -> Array:
    """Whether each text matches any of the patterns."""
    alternatives = [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
    regex = re.compile("|".join(alternatives), re.DOTALL)
    matching_texts = [text for text in pc.unique(column).to_pylist() if regex.fullmatch(text)]
    return np.asarray(pc.is_in(column, pa.array(matching_texts, pa.string())))


def _without_dangling_flows(rows: pa.Table) -> pa.Table:
    """Drops the flows whose start or end is not among the rows."""
    present_starts = set(_identities(rows, "flow_start", "stream", "index"))
    present_ends = set(_identities(rows, "flow_end", "stream", "flow_index"))
    flow_starts = _identities(rows, "flow", "peer_stream", "peer_index")
    flow_ends = _identities(rows, "flow", "stream", "index")
    is_flow = np.asarray(pc.is_in(rows["kind"], pa.array(["flow"])), bool)
    keep = ~is_flow
    keep[is_flow] = [
        start in present_starts and end in present_ends
        for start, end in zip(flow_starts, flow_ends, strict=True)
    ]
    return rows.filter(keep)


def _identities(
    rows: pa.Table, kind: str, stream_column: str, index_column: str
) -> list[tuple[str, int]]:
    """Returns a `(stream, index)` from these two columns for each row of one kind."""
    of_kind = rows.select(["kind", stream_column, index_column]).filter(pc.field("kind") == kind)
    streams = of_kind[stream_column].cast(pa.string()).to_pylist()
    return list(zip(streams, of_kind[index_column].to_pylist(), strict=True))
