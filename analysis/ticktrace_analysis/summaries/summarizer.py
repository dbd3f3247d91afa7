"""Turns one job's batches into summaries, as they come off the log.

While a stream makes steps, its rows say all that diagnosis needs. A hung step has no row. So when
a stream stands still, is overdue or has ended, its last spans are passed on as they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX
from ticktrace_analysis.model.last_spans import MAX_SPANS_OF_RANK, STILL_NS, room_for_each
from ticktrace_analysis.model.spans import by_text
from ticktrace_analysis.summaries import relevance, tally
from ticktrace_analysis.summaries.cells import is_step
from ticktrace_analysis.summaries.open_steps import Chunk, OpenSteps, is_counted, read_spans
from ticktrace_analysis.summaries.stream_table import StreamTable
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import Array, EventKind, StreamRole, StreamState
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.status import OBSERVATION
from ticktrace_schemas.summary import Summary

_STEPS_UNTIL_OVERDUE = 2
_SILENT_SECONDS = 4
_FORGET_AFTER_SECONDS = 600
_MERGE_AFTER_SECONDS = 30  # By then, any last spans have been passed on.
_MAX_HELD_SECONDS = 6 * 3600  # A trainer may never end a step.
_MAX_HELD_OFFSET_SECONDS = 900  # A successor leaves a step that is older to the store's readers.


class Source(NamedTuple):
    """A batch, and where on `timeline` it was read."""

    batch: Batch
    partition: int
    offset: int


class Summarizer:
    """One job's streams, on the partitions that this worker has. Times are its own seconds."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._streams = StreamTable()
        self._open = OpenSteps(self._streams)

    @property
    def is_empty(self) -> bool:
        """Whether it has forgotten every stream."""
        return not len(self._streams)

    def span_count(self) -> int:
        """How many spans it holds."""
        return self._open.span_count()

    def take(self, sources: Sequence[Source], now: float) -> Summary:
        """Sums up these batches. It leaves out the events that it has had before."""
        streams = self._streams
        batch = concat([source.batch for source in sources])
        stream_counts = [len(source.batch.streams) for source in sources]
        slots = streams.slots(batch)
        streams["heard_at"][slots] = now
        streams["partition"][slots] = np.repeat([each.partition for each in sources], stream_counts)
        new = streams.seen.admit(batch)
        counted = tally.count(batch, new, np.repeat(np.arange(len(sources)), stream_counts))

        roles = batch.per_event(batch.streams["role"]).take(new)
        wanted = new[roles != StreamRole.CAPTURE]
        is_passed_on = relevance.is_evidence(batch, wanted) | relevance.is_milestone(batch, wanted)
        offsets = {source.partition: source.offset for source in reversed(sources)}
        last_spans = self._hold(batch, new[roles == StreamRole.TRAINER], slots, offsets, now)

        is_stopped, is_incomplete = self._read_heartbeats(batch, slots)
        summary = self._close(is_stopped, is_incomplete)
        lone_spans = last_spans.where(self._needs_news(last_spans, is_stopped))
        streams["passed_on_ns"][lone_spans["stream"]] = lone_spans["end"]
        return replace(
            summary,
            evidence=_without_reports([_select(batch, wanted[is_passed_on])]),
            last_spans=_without_reports(
                [_select(batch, lone_spans["position"]), summary.last_spans]
            ),
            tally=counted,
            heartbeats=_heartbeats(batch),
        )

    def look_around(self, now: float, is_last_look: bool = False) -> Summary:
        """Passes on what is held of silent streams, and lets go of what is no longer needed."""
        streams = self._streams
        slots = streams.in_use()
        silence_seconds = now - streams["heard_at"]
        is_silent = np.zeros(len(streams.keys), bool)
        is_silent[slots] = is_last_look | (silence_seconds[slots] > _SILENT_SECONDS)
        is_imported = streams["is_imported"] > 0
        summary = self._close(is_silent & ~is_imported, must_wait=is_imported)
        self._forget(slots[silence_seconds[slots] > _FORGET_AFTER_SECONDS])
        self.let_go(keeps_closed=True)
        self._open.merge_older_than(now - _MERGE_AFTER_SECONDS)
        while self._open.chunks and now - self._open.chunks[0].came_at > _MAX_HELD_SECONDS:
            self._open.give_up_oldest()
        return summary

    def let_go(self, keeps_closed: bool) -> None:
        """Drops the spans that are done with. `keeps_closed` spares those of the last steps."""
        streams = self._streams
        first_needed = streams["last_closed"].copy()
        if keeps_closed:
            recent = streams["next_index"] - room_for_each(len(streams))
            first_needed = np.minimum(streams["revisable_from"], recent)
        else:
            streams["revisable_from"][:] = first_needed
            streams["before_last_closed"][:] = first_needed
        first_needed[streams["has_ended"] > 0] = INT64_MAX
        self._open.keep_from(first_needed)

    def give_up_oldest(self) -> None:
        """Drops its oldest spans. The store's readers sum up their steps from the events."""
        self._open.give_up_oldest()

    def oldest_held_offset(self, partition: int, now: float) -> int | None:
        """Where a successor has to begin, to have all that this holds of a partition."""
        recent = (
            each for each in self._open.chunks if now - each.came_at < _MAX_HELD_OFFSET_SECONDS
        )
        return next((each.offsets[partition] for each in recent if partition in each.offsets), None)

    def revoke(self, partition: int) -> None:
        """Forgets the streams of a partition."""
        slots = self._streams.in_use()
        self._forget(slots[self._streams["partition"][slots] == partition])
        for chunk in self._open.chunks:
            chunk.offsets.pop(partition, None)

    def _forget(self, slots: Array) -> None:
        if len(slots):
            self._open.remove(slots)
            self._streams.forget(slots)

    def _hold(
        self, batch: Batch, positions: Array, slots: Array, offsets: dict[int, int], now: float
    ) -> SparseTable:
        """Holds the trainers' spans that matter. Returns each one's last that shows progress."""
        streams = self._streams
        spans = read_spans(batch, positions, streams, slots)
        progress = np.flatnonzero(relevance.shows_progress(batch, spans))
        lasts = progress[np.diff(spans["stream"].take(progress), append=-1) != 0]
        last_spans = spans.take(lasts)
        np.maximum.at(streams["progress_ns"], last_spans["stream"], last_spans["end"])

        # A first step is overdue by the time since the stream's first spans.
        firsts = last_spans.where(streams["step_end_ns"][last_spans["stream"]] == 0)
        streams["step_end_ns"][firsts["stream"]] = firsts["end"]
        steps = spans.where(is_step(spans))
        streams["step_ns"][steps["stream"]] = steps["end"] - steps["start"]
        np.maximum.at(streams["step_end_ns"], steps["stream"], steps["end"])

        # Of the spans that are no part of a step, the last of a batch is enough to show progress.
        is_held = is_counted(spans)
        is_held[lasts] = True
        is_live = streams["is_imported"][spans["stream"]] == 0
        self._open.add(Chunk(spans.where(is_held), batch if is_live.any() else None, offsets, now))
        return last_spans

    def _read_heartbeats(self, batch: Batch, slots: Array) -> tuple[Array, Array]:
        """By slot: whether it makes no steps for now; and whether it is an incomplete import."""
        streams = self._streams
        reports = batch.streams
        seen_ns = reports["seen_ns"]
        is_idle = seen_ns - streams["progress_ns"][slots] > STILL_NS
        overdue_ns = np.maximum(_STEPS_UNTIL_OVERDUE * streams["step_ns"][slots], STILL_NS)
        is_overdue = seen_ns - streams["step_end_ns"][slots] > overdue_ns
        has_spans = streams["next_index"][slots] > 0
        is_stopped = (is_idle | is_overdue) & has_spans & (reports["state"] == StreamState.RUNNING)
        # The shipper has seen a signal, an exception or a stall.
        open_spans = np.flatnonzero(batch.events["kind"] == EventKind.OPEN)
        is_observed = by_text(batch, batch.events["category"][open_spans], OBSERVATION.__eq__, bool)
        is_stopped[batch.threads["stream"][batch.events["thread"][open_spans[is_observed]]]] = True

        for row in np.flatnonzero(reports["state"] > StreamState.RUNNING).tolist():
            is_stopped[row] = True
            key = streams.keys[slots[row]]
            is_whole = not streams.seen.count_missing(key, int(reports["events"][row]))
            streams["has_ended"][slots[row]] = is_whole or not reports["imported"][row]
        by_slot = np.zeros(len(streams.keys), bool)
        by_slot[slots[is_stopped]] = True
        return by_slot, (streams["is_imported"] > 0) & (streams["has_ended"] == 0)

    def _close(self, is_stopped: Array, must_wait: Array) -> Summary:
        """The rows that are complete and whole, and the last spans of the stopped streams."""
        steps, is_whole = self._open.close(is_stopped, must_wait)
        streams = self._streams
        np.maximum(streams["passed_on_ns"], streams["closed_end_ns"], out=streams["passed_on_ns"])
        return Summary(self._job, steps.where(is_whole), last_spans=self._last_spans(is_stopped))

    def _needs_news(self, last_spans: SparseTable, is_stopped: Array) -> Array:
        """Whether each is of a stream in a long step, which would else seem to stand still."""
        slot = last_spans["stream"]
        is_news = last_spans["end"] - self._streams["passed_on_ns"][slot] > STILL_NS
        return np.asarray(is_news & ~is_stopped[slot] & (self._streams["is_imported"][slot] == 0))

    def _last_spans(self, is_stopped: Array) -> Batch | None:
        """The newest of these streams' spans, as far as they have not been passed on."""
        streams = self._streams
        is_due = is_stopped & (streams["passed_on_below"] < streams["next_index"])
        is_due &= streams["is_imported"] == 0
        if not is_due.any():
            return None
        first_indexes = np.where(is_due, streams["passed_on_below"], INT64_MAX)
        room = np.full(len(is_due), min(2 * room_for_each(len(streams)), MAX_SPANS_OF_RANK))
        parts = []
        for chunk in reversed(self._open.chunks):
            if not chunk.batch:
                continue
            spans = chunk.spans
            is_wanted = (spans["index"] >= first_indexes.take(spans["stream"])) & (
                spans["sample"] == 0
            )
            chosen = _last_of_each(spans["stream"], np.flatnonzero(is_wanted), room)
            if len(chosen):
                parts.append(chunk.batch.select(spans["position"][chosen]))
        streams["passed_on_below"][is_due] = streams["next_index"][is_due]
        streams["passed_on_ns"][is_due] = streams["progress_ns"][is_due]
        return _without_reports(parts[::-1])


def _last_of_each(slots: Array, chosen: Array, room: Array) -> Array:
    """The last of the chosen rows of each slot that fit its room, which is then that much less."""
    chosen = chosen[np.argsort(slots[chosen], kind="stable")]
    of_row = slots[chosen]
    later_rows = np.searchsorted(of_row, of_row, "right") - np.arange(len(chosen))
    chosen = chosen[later_rows <= room[of_row]]
    room -= np.bincount(slots[chosen], minlength=len(room))
    return np.asarray(chosen)


def _select(batch: Batch, positions: Array) -> Batch | None:
    return batch.select(positions) if len(positions) else None


def _without_reports(parts: Sequence[Batch | None]) -> Batch | None:
    """One batch of these events, whose streams only say who they are."""
    batches = [part for part in parts if part]
    if not batches:
        return None
    batch = concat(batches)
    streams = batch.streams.copy()
    streams["state"] = StreamState.UNREPORTED
    return replace(batch, streams=streams)


def _heartbeats(batch: Batch) -> Batch | None:
    reported = np.flatnonzero(batch.streams["state"] != StreamState.UNREPORTED)
    open_spans = np.flatnonzero(batch.events["kind"] == EventKind.OPEN)
    return batch.select(open_spans, reported) if len(reported) or len(open_spans) else None
