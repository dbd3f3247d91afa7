"""Makes up for lost heartbeats, from what the streams' events say of them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import NO_STEP
from ticktrace_schemas.status import Status
from ticktrace_store.chain import Chain

_IDENTITY = ["stream", "job", "attempt", "rank", "host"]
_READ = [*_IDENTITY, "pid", "kind", "category", "process", "start_ns", "duration_ns", "unfinished"]
_SUMMARY = {
    "pid": "min",
    "start_ns": "min",
    "end_ns": "max",
    "unfinished": "any",
    "trains": "any",
    "is_host": "all",
    "has_process": "any",
}


def streams(chain: Chain, numbers: list[int], counts: dict[str, int]) -> list[Status]:
    """Reads all of these files. `counts` has how many events each wanted stream has sent."""
    wanted = pc.field("stream").isin(pa.array(list(counts))) & (pc.field("kind") != "flow")
    parts = []
    for number in numbers:
        with chain.passing_over_damage(), chain.open(number) as (parquet, _):
            parts.append(_summarise(_facts(parquet.read(_READ).filter(wanted))))
    rows = _summarise(pa.concat_tables(parts)).to_pylist() if parts else []
    return [_status(row, counts[row["stream"]]) for row in rows]


def _facts(rows: pa.Table) -> pa.Table:
    category = rows["category"].cast(pa.string())
    identity = {name: rows[name].cast(pa.string()) for name in _IDENTITY if name != "rank"}
    return pa.table(
        {
            **identity,
            **{name: rows[name] for name in ("rank", "pid", "start_ns", "unfinished")},
            "end_ns": pc.add(rows["start_ns"], rows["duration_ns"]),
            "trains": pc.is_in(category, pa.array(["step", "collective"])),
            "is_host": pc.equal(category, "host"),
            "has_process": pc.not_equal(rows["process"].cast(pa.string()), ""),
        }
    )


def _summarise(facts: pa.Table) -> pa.Table:
    summary = facts.group_by(_IDENTITY).aggregate(list(_SUMMARY.items()))
    return summary.rename_columns({f"{name}_{how}": name for name, how in _SUMMARY.items()})


def _status(row: dict[str, Any], events: int) -> Status:
    role = "trainer" if row["trains"] else "host" if row["is_host"] else "worker"
    return Status(
        **{name: row[name] for name in (*_IDENTITY, "pid")},
        world_size=0,
        pod="",
        role=role,
        state="dead" if row["unfinished"] and not row["has_process"] else "finished",
        imported=row["has_process"] and role != "host",  # Only files name their processes.
        started_ns=row["start_ns"],
        seen_ns=row["end_ns"],
        events=events,
        dropped=0,
        hidden=0,
        step=NO_STEP,
    )
