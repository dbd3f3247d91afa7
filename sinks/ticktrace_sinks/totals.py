"""A job's event counts. They follow the streams' absolute counts, so no repeat can skew them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array, Kind, State
from ticktrace_schemas.seen import Seen

MAX_STREAMS = 100_000
_EARLIEST = -(1 << 63)


@dataclass(slots=True)
class _Stream:
    rank: int
    events: int = 0
    dropped: int = 0
    state: int = State.RUNNING
    heard_at: float = 0.0
    flows_from_ns: int = _EARLIEST  # Those that ended earlier were an earlier sink's to count.


@dataclass(slots=True)
class Rank:
    # Prometheus reads a fall as a count from zero, and a leap as new events. So whenever a total
    # takes in a past that an earlier series may have counted, it goes on under a new label.
    since_ms: int
    events: int = 0
    dropped: int = 0
    seen_ms: int = 0
    heard_at: float = 0.0
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # "step", and each phase


class Totals:
    def __init__(self, job: str, overflow: Counter[str]) -> None:
        self.ranks: dict[int, Rank] = {}
        self._job, self._overflow, self._seen = job, overflow, Seen()
        self._streams: dict[int, _Stream] = {}
        self._ended: dict[int, None] = {}  # forgotten but for their ids, oldest first
        self._silent_before = 0.0

    def admit(self, batch: Batch, time_ms: int, now: float, room: int) -> Array:
        """Takes the batch's reports, and gives the positions of its events that are new.

        `room` is for how many more ranks.
        """
        new, most_ranks = self._seen.admit(batch), len(self.ranks) + room
        past_cap = set[int]()
        reports = batch.streams[["id", "rank", "events", "dropped", "state", "seen_ns"]].tolist()
        for stream_id, number, events, dropped, state, seen_ns in reports:
            if state == State.UNREPORTED or stream_id in self._ended:
                continue
            no_rank = number not in self.ranks and len(self.ranks) >= most_ranks
            if no_rank or (stream_id not in self._streams and len(self._streams) >= MAX_STREAMS):
                self._overflow["ranks" if no_rank else "streams"] += 1
                past_cap.add(stream_id)
                continue
            rank = self.ranks.get(number) or self.ranks.setdefault(number, Rank(round(now * 1000)))
            if not (stream := self._streams.get(stream_id)):
                stream = self._streams[stream_id] = _Stream(number)
                if self._seen.missing(name := f"{stream_id:016x}", events):  # It has a past.
                    self._seen.skip(name, events)
                    stream.flows_from_ns = seen_ns
                    rank.since_ms = max(round(now * 1000), rank.since_ms + 1)
            rank.events += max(events - stream.events, 0)
            rank.dropped += max(dropped - stream.dropped, 0)
            stream.events, stream.dropped = max(events, stream.events), max(dropped, stream.dropped)
            stream.state, rank.seen_ms = max(state, stream.state), time_ms
            stream.heard_at = rank.heard_at = now
        return new[self._is_ours(batch, past_cap)[new]]

    def forget(self, before: float) -> None:
        """A silent stream of a live rank stays: if it came back, it would count from zero again."""
        self._silent_before = before
        self.ranks = {n: rank for n, rank in self.ranks.items() if rank.heard_at >= before}
        for stream_id, stream in list(self._streams.items()):
            ended = stream.state != State.RUNNING and stream.heard_at < before
            if ended or stream.rank not in self.ranks:
                del self._streams[stream_id]
            if ended:
                self._ended[stream_id] = None
        if len(self._ended) > MAX_STREAMS:
            self._ended = dict.fromkeys(list(self._ended)[-MAX_STREAMS // 2 :])
        self._seen.keep({f"{stream_id:016x}" for stream_id in self._streams})

    def samples(self) -> Iterator[Sample]:
        job, streams = self._job, self._streams
        missing = sum(self._seen.missing(f"{key:016x}", s.events) for key, s in streams.items())
        yield Sample(metrics.MISSING, (job,), missing)
        states = Counter(s.state for s in streams.values() if s.heard_at >= self._silent_before)
        for state in list(State)[1:]:
            yield Sample(metrics.STREAMS, (job, state.name.lower()), states[state])
        for number, rank in self.ranks.items():
            labels = job, str(number), str(rank.since_ms)
            yield Sample(metrics.EVENTS, labels, rank.events)
            yield Sample(metrics.DROPPED, labels, rank.dropped)
            yield Sample(metrics.RANK_SEEN, labels[:2], rank.seen_ms / 1000)

    def _is_ours(self, batch: Batch, past_cap: set[int]) -> Array:
        """For each event, whether it is this sink's to count. `pair` sends old flows again."""
        ids, events = batch.streams["id"].tolist(), batch.events
        ours = batch.for_each_event(
            np.array([i not in self._ended and i not in past_cap for i in ids])
        )
        if (is_flow := events["kind"] == Kind.FLOW).any():
            starts = [
                s.flows_from_ns if (s := self._streams.get(i)) else -_EARLIEST - 1 for i in ids
            ]
            ends = events["start_ns"] + events["duration_ns"]
            ours &= ~is_flow | (ends >= batch.for_each_event(np.array(starts)))
        return ours
