"""Drops repeated summaries. A step's row, like a run of a tally, stands for a range of events."""

import numpy as np

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.sparse import SparseTable


def latest_revisions(rows: SparseTable) -> Array:
    """The position of each step's latest revision, by stream and then by index."""
    order = np.lexsort((-rows["revision"], rows["index"], rows["stream"]))
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (np.diff(rows["index"][order]) != 0) | (np.diff(rows["stream"][order]) != 0)
    return order[is_first]


def admit_steps(seen: SeenEvents, rows: SparseTable) -> Array:
    """Marks these rows as seen, and returns the positions of the new ones, by stream and index.

    A row is also new if it has a later event than any revision before it.
    """
    positions = latest_revisions(rows)
    streams, first, stop, index = (
        rows[name].take(positions) for name in ("stream", "first_index", "stop_index", "index")
    )
    begins_run = np.ones(len(positions), bool)
    begins_run[1:] = (streams[1:] != streams[:-1]) | (first[1:] != stop[:-1])
    starts = np.flatnonzero(begins_run)
    ends = np.append(starts, len(positions))[1:]

    is_new = np.ones(len(positions), bool)
    runs = (
        each.tolist() for each in (streams[starts], first[starts], stop[ends - 1], starts, ends)
    )
    for stream, low, high, start, end in zip(*runs, strict=True):
        key = f"{stream:016x}"
        if seen.end_index(key) > low:
            is_new[start:end] = ~seen.has(key, index[start:end])
        seen.add(key, low, high)
    is_new |= _admit_revisions(seen, streams, index, rows["revision"].take(positions))
    return positions[is_new]


def _admit_revisions(seen: SeenEvents, streams: Array, indexes: Array, revisions: Array) -> Array:
    revised = np.flatnonzero(revisions)
    keys = [f"{stream:016x}/revised" for stream in streams[revised].tolist()]
    last_events = indexes[revised] + revisions[revised]
    is_new = np.zeros(len(streams), bool)
    is_new[revised] = last_events >= np.fromiter(map(seen.end_index, keys), np.int64, len(keys))
    for key, last_event in zip(keys, last_events.tolist(), strict=True):
        seen.skip(key, last_event + 1)
    return is_new


def admit_runs(seen: SeenEvents, runs: SparseTable) -> Array:
    """Marks a tally's runs as seen, and returns whether all of each is new."""
    first = runs["first_index"]
    keys = map("{:016x}{}".format, runs["stream"].tolist(), _suffixes(runs["is_flow"]))
    are_new = map(seen.add, keys, first.tolist(), (first + runs["count"]).tolist())
    return np.fromiter(are_new, bool, len(runs))


def _suffixes(is_flow: Array) -> list[str]:
    suffixes: list[str] = np.array(["", "/flows"], object).take(is_flow).tolist()
    return suffixes


def is_unseen(seen: SeenEvents, events: Batch) -> Array:
    """Whether each of a summary's events is new. Ask before its tally is admitted."""
    keys = [f"{stream:016x}" for stream in events.streams["id"].tolist()]
    rows = events.stream_rows()
    indexes = events.events["index"].view(np.int64)
    is_new = indexes >= np.fromiter(map(seen.end_index, keys), np.int64, len(keys)).take(rows)
    old = np.flatnonzero(~is_new)
    if len(old):
        is_new[old] = ~seen.has_each(keys, rows[old], indexes[old])
    return np.asarray(is_new)
