"""Summaries to and from the fields of their records."""

from typing import Any

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.metrics import BUCKETS_SECONDS
from ticktrace_schemas.packing import MAX_NAME_CHARACTERS, PackedBatch, pack, unpack
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import COLLECTIVE, STEP, Steps
from ticktrace_schemas.summary import BUCKET, RUN, Summary, Tally

_SEPARATOR = b"\xff"  # never a part of UTF-8
_MAX_RANK = (1 << 31) - 1


def to_fields(summary: Summary) -> dict[str, Any]:
    """The fields of `avro/summary.v1.avsc`."""
    return {
        "job": summary.job,
        "strings": _SEPARATOR.join(map(str.encode, summary.steps.strings)),
        "steps": summary.steps.rows.pack(),
        "collectives": summary.steps.collectives.pack(),
        "evidence": _pack_batch(summary.evidence),
        "last_spans": _pack_batch(summary.last_spans),
        "names": _SEPARATOR.join(map(str.encode, summary.tally.names)),
        "runs": summary.tally.runs.pack(),
        "buckets": summary.tally.buckets.pack(),
        "heartbeats": _pack_batch(summary.heartbeats),
    }


def from_fields(fields: dict[str, Any]) -> Summary:
    """Raises BadRecord for fields that are inconsistent."""
    job = fields["job"]
    if not 0 < len(job) <= MAX_NAME_CHARACTERS:
        raise BadRecord(f"its job is empty, or has over {MAX_NAME_CHARACTERS} characters")
    steps = Steps(
        _unpack_strings(fields["strings"]),
        SparseTable.unpack(fields["steps"], STEP),
        SparseTable.unpack(fields["collectives"], COLLECTIVE),
    )
    tally = Tally(
        _unpack_strings(fields["names"]),
        SparseTable.unpack(fields["runs"], RUN),
        SparseTable.unpack(fields["buckets"], BUCKET),
    )
    _check_steps(steps)
    _check_tally(tally)
    evidence, last_spans, heartbeats = (
        _unpack_batch(fields[name], job) for name in ("evidence", "last_spans", "heartbeats")
    )
    return Summary(job, steps, evidence, last_spans, tally, heartbeats)


def _pack_batch(batch: Batch | None) -> dict[str, bytes] | None:
    return pack(batch)._asdict() if batch else None


def _unpack_batch(fields: dict[str, bytes] | None, job: str) -> Batch | None:
    if fields is None:
        return None
    batch = unpack([PackedBatch(**fields)], rows.EVENT)
    if any(batch.strings[number] != job for number in set(batch.streams["job"].tolist())):
        raise BadRecord("a summary has a stream of another job")
    return batch


def _unpack_strings(packed: bytes) -> list[str]:
    try:
        return list(map(bytes.decode, packed.split(_SEPARATOR)))
    except UnicodeDecodeError as error:
        raise BadRecord(f"a string is not UTF-8: {error.reason}") from None


def _check_steps(steps: Steps) -> None:
    table = steps.rows
    if table["collectives"].sum() != len(steps.collectives):
        raise BadRecord("collectives is not as long as the steps say")
    _check_range(steps.collectives, "group", len(steps.strings) - 1)
    for column in ("attempt", "host"):
        _check_range(table, column, len(steps.strings) - 1)
    for column in ("first_index", "stop_index", "revision"):
        _check_range(table, column, rows.MAX_INDEX + 1)
    _check_range(table, "rank", _MAX_RANK)
    if ((table["index"] < table["first_index"]) | (table["index"] >= table["stop_index"])).any():
        raise BadRecord("a step's index is outside its events")
    if (table["step"] < 0).any() or rows.sum_overflows(table["start_ns"], table["span_ns"]):
        raise BadRecord("a step has no number, or ends outside the years 1678 to 2262")


def _check_tally(tally: Tally) -> None:
    _check_range(tally.runs, "first_index", rows.MAX_INDEX)
    _check_range(tally.runs, "rank", _MAX_RANK)
    _check_range(tally.buckets, "name", len(tally.names) - 1)
    _check_range(tally.buckets, "bucket", len(BUCKETS_SECONDS))
    if not tally.runs["count"].all():
        raise BadRecord("a run has no events")


def _check_range(table: SparseTable, column: str, highest: int) -> None:
    values = table.arrays.get(column)
    if values is not None and not 0 <= values.min() <= values.max() <= highest:
        raise BadRecord(f"column {column} has a value outside 0 to {highest}")
