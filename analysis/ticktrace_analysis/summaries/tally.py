"""Counts events for the metrics: which have come, and how long the spans and flows took."""

import numpy as np

from ticktrace_analysis.model import spans
from ticktrace_analysis.model.arrays import distinct, run_starts
from ticktrace_analysis.model.spans import by_text
from ticktrace_schemas.batch import Batch, distinct_strings
from ticktrace_schemas.metrics import BUCKETS_SECONDS
from ticktrace_schemas.rows import Array, EventFlag, EventKind, StreamRole
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.summary import BUCKET, RUN, TIMED_PHASES, Tally

_BOUNDS_NS = np.array([round(bound * 1e9) for bound in BUCKETS_SECONDS])
_PHASE_NUMBERS = {name: number for number, name in enumerate(TIMED_PHASES[:-1])}
_COLLECTIVE = len(TIMED_PHASES) - 1
_NO_PHASE = len(TIMED_PHASES)


def bucket_of(durations_ns: Array) -> Array:
    """Each duration's bucket in the histograms."""
    return np.searchsorted(_BOUNDS_NS, durations_ns)


def count(batch: Batch, new: Array, source_of_stream: Array) -> Tally:
    """The tally of the events at these positions. The sources are by row of the batch's streams."""
    if not len(new):
        return Tally()
    events = batch.events
    stream_rows = batch.stream_rows().take(new)
    kinds = events["kind"].take(new)
    is_flow = kinds == EventKind.FLOW
    indexes = events["index"].take(new).view(np.int64)
    begins_run = run_starts(stream_rows, is_flow, indexes - np.arange(len(new)))
    firsts = np.flatnonzero(begins_run)
    runs = {
        "stream": batch.streams["id"][stream_rows[firsts]],
        "rank": batch.streams["rank"][stream_rows[firsts]],
        "source": source_of_stream[stream_rows[firsts]],
        "first_index": indexes[firsts],
        "count": np.diff(firsts, append=len(new)),
        "is_flow": is_flow[firsts],
    }

    is_finished = events["flags"].take(new) & EventFlag.UNFINISHED == 0
    is_timed = ((kinds == EventKind.SPAN) & is_finished) | is_flow
    # A capture's operators would use up the room for names.
    is_timed &= (batch.streams["role"] != StreamRole.CAPTURE).take(stream_rows)
    timed = np.flatnonzero(is_timed)
    positions = new.take(timed)
    durations_ns = events["duration_ns"].take(positions)

    phases = np.where(is_flow[timed], _NO_PHASE, _phases(batch, positions))
    keys = (np.cumsum(begins_run).take(timed) - 1) * (_NO_PHASE + 1) + phases
    by_run = np.bincount(keys, durations_ns, len(firsts) * (_NO_PHASE + 1)).reshape(len(firsts), -1)
    runs |= {f"{name}_ns": by_run[:, number] for number, name in enumerate(TIMED_PHASES)}

    sources = source_of_stream.take(stream_rows.take(timed))
    names, buckets = _buckets(batch, positions, sources, is_flow[timed])
    return Tally(names, SparseTable.of(RUN, runs), buckets)


def _phases(batch: Batch, positions: Array) -> Array:
    """For each span, its number in `TIMED_PHASES`, or `_NO_PHASE`."""
    events = batch.events
    names = events["name"].take(positions)
    phases = by_text(batch, names, lambda name: _PHASE_NUMBERS.get(name, _NO_PHASE), np.int8)
    categories = events["category"].take(positions)
    calls = np.flatnonzero(by_text(batch, categories, "collective".__eq__, bool))
    is_async = by_text(batch, events["args"].take(positions[calls]), spans.is_async, bool)
    phases[calls[~is_async]] = _COLLECTIVE
    waits = np.flatnonzero(by_text(batch, categories, "wait".__eq__, bool))
    groups = events["group"].take(positions[waits])
    phases[waits[by_text(batch, groups, len, np.int64) > len("{}")]] = _COLLECTIVE
    return phases


def _buckets(
    batch: Batch, positions: Array, sources: Array, is_flow: Array
) -> tuple[list[str], SparseTable]:
    durations_ns = batch.events["duration_ns"].take(positions)
    used, name_index = distinct(batch.events["name"].take(positions))
    names, numbers = distinct_strings(batch.strings, np.r_[0, used].astype(np.intp))
    shape = int(sources.max(initial=0)) + 1, len(names), 2, len(_BOUNDS_NS) + 1
    columns = sources, numbers[1:].take(name_index), is_flow, bucket_of(durations_ns)
    keys, key_index = distinct(np.ravel_multi_index(columns, shape))
    fields = ("source", "name", "is_flow", "bucket")
    buckets: dict[str, Array] = dict(zip(fields, np.unravel_index(keys, shape), strict=True))
    buckets["count"] = np.bincount(key_index, minlength=len(keys))
    buckets["skewed"] = np.bincount(key_index[durations_ns < 0], minlength=len(keys))
    buckets["seconds"] = np.bincount(key_index, durations_ns.clip(min=0), len(keys)) / 1e9
    return names, SparseTable.of(BUCKET, buckets)
