"""Sums up stored events, for which `summarize` has left no rows. It is the same code that does."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import event_rows
from ticktrace_analysis.model.last_spans import MAX_SPANS_OF_RANK
from ticktrace_analysis.summaries import relevance
from ticktrace_analysis.summaries.open_steps import Chunk, Closed, OpenSteps, is_counted, read_spans
from ticktrace_analysis.summaries.stream_table import StreamTable
from ticktrace_schemas.rows import Array, StreamRole
from ticktrace_schemas.status import StreamStatus

LAST_EVENTS = 4 * MAX_SPANS_OF_RANK  # of a trainer, among which its last spans are
_MAX_SPANS = 10_000_000


class Rebuilt(NamedTuple):
    """What some events have given. The masks are over those events."""

    closed: Closed
    is_passed_on: Array  # as evidence
    is_recent: Array  # It may show where its rank stands.


class Rebuilder:
    """Takes some streams' events in the order of their recording. Any of them may be missing."""

    def __init__(self, streams: Collection[StreamStatus]) -> None:
        self._statuses = {int(stream.stream, 16): stream for stream in streams}
        self._streams = StreamTable()
        self._open = OpenSteps(self._streams)

    def take(self, rows: pa.Table, exhausted: Collection[str]) -> Rebuilt:
        """Takes rows of the store's table, but no flows. `exhausted` streams will get no more."""
        batch = event_rows.to_batch(rows)
        statuses = [self._statuses[stream_id] for stream_id in batch.streams["id"].tolist()]
        batch.streams["role"] = [StreamRole[status.role.upper()] for status in statuses]
        batch.streams["imported"] = [status.imported for status in statuses]
        streams = self._streams
        slots = streams.slots(batch)
        streams["has_ended"][slots] = [status.stream in exhausted for status in statuses]
        streams.seen.admit(batch)

        every = np.arange(len(rows))
        is_of_trainer = batch.per_event(batch.streams["role"] == StreamRole.TRAINER)
        spans = read_spans(batch, every[is_of_trainer], streams, slots)
        self._open.add(Chunk(spans.where(is_counted(spans))))
        closed = self._close(is_final=streams["has_ended"] > 0)

        events = batch.events
        first_recent = np.array([status.events - LAST_EVENTS for status in statuses])
        current_steps = np.array([status.step for status in statuses])
        is_recent = events["index"].view(np.int64) >= batch.per_event(first_recent)
        is_recent |= (events["step"] < 0) | (events["step"] >= batch.per_event(current_steps))
        is_passed_on = relevance.is_evidence(batch, every) | relevance.is_milestone(batch, every)
        return Rebuilt(closed, is_passed_on, is_recent & is_of_trainer)

    def finish(self) -> Closed:
        """Closes the steps that still wait for more events."""
        return self._close(is_final=np.ones(len(self._streams.keys), bool))

    def _close(self, is_final: Array) -> Closed:
        streams = self._streams
        closed = self._open.close(is_final, must_wait=(streams["is_imported"] > 0) & ~is_final)
        self._open.keep_from(np.where(is_final, streams["next_index"], streams["revisable_from"]))
        while self._open.span_count() > _MAX_SPANS:
            self._open.give_up_oldest()
        return closed
