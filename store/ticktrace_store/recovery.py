"""Rebuilds the status of streams whose heartbeats are lost, from what their events say."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import NO_STEP
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.snapshot import Snapshot

_IDENTITY_COLUMNS = ["stream", "job", "attempt", "rank", "host"]
_READ_COLUMNS = [
    *_IDENTITY_COLUMNS,
    "pid",
    "kind",
    "category",
    "process",
    "start_ns",
    "duration_ns",
    "unfinished",
]
# How each fact about an event is combined over a stream. The results can be combined again.
_AGGREGATIONS = {
    "pid": "min",
    "start_ns": "min",
    "end_ns": "max",
    "unfinished": "any",
    "is_training": "any",
    "is_host_sample": "all",
    "has_process_name": "any",
}


def rebuild_statuses(snapshot: Snapshot, event_counts: dict[str, int]) -> list[StreamStatus]:
    """Reads a whole chain, and returns a status for each wanted stream that has rows in it.

    `event_counts` names the wanted streams, with how many events each has sent.
    """
    is_wanted = pc.field("stream").isin(pa.array(list(event_counts))) & (pc.field("kind") != "flow")
    part_summaries = []
    for file in snapshot.files:
        for part in snapshot.parts(file):
            rows = snapshot.read(part, _READ_COLUMNS)
            if rows is not None:
                part_summaries.append(_aggregate_by_stream(_event_facts(rows.filter(is_wanted))))
    if not part_summaries:
        return []
    summaries = _aggregate_by_stream(pa.concat_tables(part_summaries)).to_pylist()
    return [_to_status(summary, event_counts[summary["stream"]]) for summary in summaries]


def _event_facts(rows: pa.Table) -> pa.Table:
    """Returns the identity columns as plain values, and the columns of `_AGGREGATIONS`."""
    facts = {name: rows[name].cast(pa.string()) for name in ("stream", "job", "attempt", "host")}
    for name in ("rank", "pid", "start_ns", "unfinished"):
        facts[name] = rows[name]
    category = rows["category"].cast(pa.string())
    facts["end_ns"] = pc.add(rows["start_ns"], rows["duration_ns"])
    facts["is_training"] = pc.is_in(category, pa.array(["step", "collective"]))
    facts["is_host_sample"] = pc.equal(category, "host")
    facts["has_process_name"] = pc.not_equal(rows["process"].cast(pa.string()), "")
    return pa.table(facts)


def _aggregate_by_stream(facts: pa.Table) -> pa.Table:
    summary = facts.group_by(_IDENTITY_COLUMNS).aggregate(list(_AGGREGATIONS.items()))
    original_names = {f"{name}_{function}": name for name, function in _AGGREGATIONS.items()}
    return summary.rename_columns(original_names)


def _to_status(summary: dict[str, Any], event_count: int) -> StreamStatus:
    if summary["is_training"]:
        role = "trainer"
    elif summary["is_host_sample"]:
        role = "host"
    else:
        role = "worker"
    # Apart from a host's samples, only imported files name their processes.
    has_process_name = summary["has_process_name"]
    return StreamStatus(
        stream=summary["stream"],
        job=summary["job"],
        attempt=summary["attempt"],
        rank=summary["rank"],
        host=summary["host"],
        pid=summary["pid"],
        world_size=0,
        pod="",
        role=role,
        state="dead" if summary["unfinished"] and not has_process_name else "finished",
        imported=has_process_name and role != "host",
        started_ns=summary["start_ns"],
        seen_ns=summary["end_ns"],
        events=event_count,
        dropped=0,
        hidden=0,
        step=NO_STEP,
    )
