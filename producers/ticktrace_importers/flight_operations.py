"""Turns a Flight Recorder dump's entries into operations, with the names that the hooks use.

NCCL records a batch as one entry for each member and then a summary, all with the same sequence
numbers. Only the summary's state is ever brought up to date.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ticktrace_importers.flight_dump import Dump, Entry

MESSAGES = ("send", "recv")

_SUMMARY = "coalesced"
_SUMMARIES = (_SUMMARY, "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")
# By the back end's name in lower case, without underscores and without the endings below.
_NAMES = {
    "allreduce": "all_reduce",
    "sparseallreduce": "all_reduce",
    "allreducesparse": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "allreducebarrier": "barrier",
    "monitoredbarrier": "barrier",
    "send": "send",
    "recv": "recv",
    "recvanysource": "recv",
}
_ENDINGS = ("coalesced", "intotensor", "tensor", "single", "base", "oop")


class Operation(NamedTuple):
    """One collective, send or receive."""

    name: str
    position: int  # of its first entry in the dump
    entries: list[Entry]  # several for a coalesced collective
    is_completed: bool
    duration_ms: float | None


def operations(dump: Dump) -> list[Operation]:
    """Returns a dump's operations in the order of its entries."""
    found = [operation for batch in _batches(dump) for operation in _of_batch(dump, batch)]
    return sorted(found, key=lambda operation: operation.position)


def _hook_name(entry: Entry) -> str:
    key = entry.operation.lower().replace("_", "")
    for ending in _ENDINGS:
        key = key.removesuffix(ending)
    return _NAMES.get(key) or entry.profiling_name.split(":", 1)[-1]


def _batches(dump: Dump) -> Iterator[list[int]]:
    """Yields the positions of the entries that were launched together. Most are alone."""
    open_batches: dict[int, list[int]] = {}
    for position, entry in enumerate(dump.entries):
        batch = open_batches.setdefault(entry.pg_id, [])
        if batch and not _continues(dump.entries[batch[-1]], entry):
            yield batch
            batch = open_batches[entry.pg_id] = []
        batch.append(position)
    yield from open_batches.values()


def _continues(previous: Entry, entry: Entry) -> bool:
    return (
        entry.backend != "gloo"
        and previous.operation not in _SUMMARIES
        and previous.collective_seq_id == entry.collective_seq_id
        and previous.p2p_seq_id == entry.p2p_seq_id
    )


def _of_batch(dump: Dump, positions: list[int]) -> Iterator[Operation]:
    """Yields each message of a batch, and its collectives as one."""
    last = dump.entries[positions[-1]]
    has_summary = last.operation in _SUMMARIES
    if has_summary and (len(positions) > 1 or last.is_p2p):
        positions = positions[:-1]
    is_completed = _is_completed(last)
    if not has_summary and len(positions) > 1:
        # A dump of only the active entries lacks the summary of a batch that has completed.
        is_completed = is_completed or _status_has_passed(dump, last)

    collectives = []
    for position in positions:
        entry = dump.entries[position]
        name = _hook_name(entry)
        if name in MESSAGES:
            has_ended = is_completed or _is_completed(entry)
            yield Operation(name, position, [entry], has_ended, entry.duration_ms)
        else:
            collectives.append(position)
    if collectives:
        entries = [dump.entries[position] for position in collectives]
        name = _hook_name(entries[0] if last.operation == _SUMMARY else last)
        yield Operation(name, collectives[0], entries, is_completed, last.duration_ms)


def _is_completed(entry: Entry) -> bool:
    """Gloo never sets the state. NCCL does, and also retires an operation that has failed."""
    return entry.state == "completed" or (entry.retired and entry.backend != "nccl")


def _status_has_passed(dump: Dump, entry: Entry) -> bool:
    status = dump.pg_status.get(entry.pg_id)
    number = entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id
    return status is not None and status.last_completed_collective >= number
