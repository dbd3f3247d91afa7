"""A job's event counts. They follow the streams' absolute counts, so no repeat can skew them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, INT64_MIN
from ticktrace_analysis.model.cells import NO_LAST_STEP, LastStep
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array, EventKind, StreamState
from ticktrace_schemas.seen import SeenEvents

MAX_STREAMS = 100_000
_HEARTBEAT_COLUMNS = ["id", "rank", "events", "dropped", "state", "seen_ns"]


@dataclass(slots=True)
class _StreamTotals:
    rank: int
    events: int = 0
    dropped: int = 0
    state: int = StreamState.RUNNING
    heard_at: float = 0.0
    flows_from_ns: int = INT64_MIN  # Those that ended earlier were an earlier sink's to count.


@dataclass(slots=True)
class RankTotals:
    """The counters of one rank, over all its processes."""

    # Prometheus reads a fall as a count from zero, and a leap as new events. So whenever a total
    # takes in a past that an earlier series may have counted, it goes on under a new label.
    since_ms: int
    events: int = 0
    dropped: int = 0
    seen_ms: int = 0
    heard_at: float = 0.0
    steps: int = 0
    last_step: LastStep = NO_LAST_STEP
    seconds: dict[str, float] = field(default_factory=dict)  # "step", and each phase


class Totals:
    """Counts a job's events by rank, and tells new events from repeats."""

    def __init__(self, job: str, overflow: Counter[str]) -> None:
        self.ranks: dict[int, RankTotals] = {}
        self._job = job
        self._overflow = overflow
        self._seen = SeenEvents()
        self._streams: dict[int, _StreamTotals] = {}
        self._ended: dict[int, None] = {}  # forgotten but for their ids, oldest first
        self._silent_before = 0.0

    def admit(self, batch: Batch, time_ms: int, now: float, room_for_ranks: int) -> Array:
        """Takes the batch's heartbeats, and returns the positions of its events that are new."""
        new = self._seen.admit(batch)
        max_ranks = len(self.ranks) + room_for_ranks
        past_cap = set[int]()
        heartbeats = batch.streams[_HEARTBEAT_COLUMNS].tolist()
        for stream_id, rank_number, events, dropped, state, seen_ns in heartbeats:
            if state == StreamState.UNREPORTED or stream_id in self._ended:
                continue
            rank = self.ranks.get(rank_number)
            stream = self._streams.get(stream_id)
            has_too_many_ranks = not rank and len(self.ranks) >= max_ranks
            if has_too_many_ranks or (not stream and len(self._streams) >= MAX_STREAMS):
                self._overflow["ranks" if has_too_many_ranks else "streams"] += 1
                past_cap.add(stream_id)
                continue
            if not rank:
                rank = RankTotals(since_ms=round(now * 1000))
                self.ranks[rank_number] = rank
            if not stream:
                stream = _StreamTotals(rank_number)
                self._streams[stream_id] = stream
                if self._skip_past(stream_id, events):
                    stream.flows_from_ns = seen_ns
                    rank.since_ms = max(round(now * 1000), rank.since_ms + 1)

            rank.events += max(events - stream.events, 0)
            rank.dropped += max(dropped - stream.dropped, 0)
            rank.seen_ms = time_ms
            rank.heard_at = now
            stream.events = max(events, stream.events)
            stream.dropped = max(dropped, stream.dropped)
            stream.state = max(state, stream.state)
            stream.heard_at = now
        return new[self._is_ours(batch, past_cap)[new]]

    def forget(self, before: float) -> None:
        """Lets go of the ranks and the ended streams that have been silent since then.

        A silent stream of a live rank stays: if it came back, it would count from zero again.
        """
        self._silent_before = before
        self.ranks = {rank: each for rank, each in self.ranks.items() if each.heard_at >= before}
        for stream_id, stream in list(self._streams.items()):
            has_ended = stream.state != StreamState.RUNNING and stream.heard_at < before
            if has_ended or stream.rank not in self.ranks:
                del self._streams[stream_id]
            if has_ended:
                self._ended[stream_id] = None
        if len(self._ended) > MAX_STREAMS:
            self._ended = dict.fromkeys(list(self._ended)[-MAX_STREAMS // 2 :])
        self._seen.keep_only({f"{stream_id:016x}" for stream_id in self._streams})

    def samples(self) -> Iterator[Sample]:
        """The current value of each series."""
        job = self._job
        missing = sum(
            self._seen.count_missing(f"{stream_id:016x}", stream.events)
            for stream_id, stream in self._streams.items()
        )
        yield Sample(metrics.MISSING, (job,), missing)
        heard = (each for each in self._streams.values() if each.heard_at >= self._silent_before)
        states = Counter(stream.state for stream in heard)
        for state in StreamState:
            if state != StreamState.UNREPORTED:
                yield Sample(metrics.STREAMS, (job, state.name.lower()), states[state])
        for rank, totals in self.ranks.items():
            labels = job, str(rank), str(totals.since_ms)
            yield Sample(metrics.EVENTS, labels, totals.events)
            yield Sample(metrics.DROPPED, labels, totals.dropped)
            yield Sample(metrics.RANK_SEEN, labels[:2], totals.seen_ms / 1000)

    def _skip_past(self, stream_id: int, events: int) -> bool:
        """If a new stream had events before this sink heard of it, takes those as seen."""
        name = f"{stream_id:016x}"
        has_past = self._seen.count_missing(name, events) > 0
        if has_past:
            self._seen.skip(name, events)
        return has_past

    def _is_ours(self, batch: Batch, past_cap: set[int]) -> Array:
        """For each event, whether it is this sink's to count. `pair` sends old flows again."""
        ids = batch.streams["id"].tolist()
        is_counted = [each not in self._ended and each not in past_cap for each in ids]
        is_ours = batch.per_event(np.array(is_counted))
        events = batch.events
        is_flow = events["kind"] == EventKind.FLOW
        if is_flow.any():
            streams = map(self._streams.get, ids)
            from_ns = [stream.flows_from_ns if stream else INT64_MAX for stream in streams]
            ends_ns = events["start_ns"] + events["duration_ns"]
            is_ours &= ~is_flow | (ends_ns >= batch.per_event(np.array(from_ns)))
        return is_ours
