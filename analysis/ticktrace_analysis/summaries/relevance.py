"""Which events are passed on beside the steps' rows."""

import numpy as np

from ticktrace_analysis.model import evidence
from ticktrace_analysis.model.parts import START_UP, Part
from ticktrace_analysis.model.spans import by_text
from ticktrace_analysis.summaries import samples
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import KIND_NAMES, Array, EventFlag, EventKind, StreamRole
from ticktrace_schemas.sparse import SparseTable


def is_evidence(batch: Batch, positions: Array) -> Array:
    """Whether a source of evidence takes each of these events, and no step's row has counted it."""
    events = batch.events
    kinds = events["kind"].take(positions)
    is_taken = np.zeros(len(positions), bool)
    for column, texts in evidence.taken_texts().items():
        if column == "kind":
            is_taken |= np.array([name in texts for name in KIND_NAMES]).take(kinds)
        else:
            is_taken |= by_text(batch, events[column].take(positions), texts.__contains__, bool)
    is_taken &= kinds <= EventKind.PROBE

    counters = np.flatnonzero(is_taken & (kinds == EventKind.COUNTER))
    threads = events["thread"].take(positions[counters])
    roles = batch.streams["role"][batch.threads["stream"][threads]]
    counters = counters[roles == StreamRole.TRAINER]
    is_taken[counters] = samples.read(batch, positions[counters]) == 0
    return is_taken


def is_milestone(batch: Batch, positions: Array) -> Array:
    """Whether each event is a stream's first, a stage of start-up, or was open at its end."""
    events = batch.events
    is_span = events["kind"].take(positions) == EventKind.SPAN
    is_unfinished = events["flags"].take(positions) & EventFlag.UNFINISHED > 0
    is_start_up = by_text(batch, events["category"].take(positions), START_UP.__eq__, bool)
    is_first = (events["index"].take(positions) == 0) & (
        events["kind"].take(positions) != EventKind.FLOW
    )
    return np.asarray(is_first | (is_span & (is_unfinished | is_start_up)))


def shows_progress(batch: Batch, spans: SparseTable) -> Array:
    """A thread that logs or polls goes on through a hang, and may set off the collector."""
    pids = batch.threads["pid"].copy().take(batch.events["thread"].take(spans["position"]))
    is_work = (spans["part"] != Part.NONE) | ((spans["tid"] == pids) & (spans["sample"] == 0))
    return np.asarray(is_work & (spans["part"] != Part.GC))
