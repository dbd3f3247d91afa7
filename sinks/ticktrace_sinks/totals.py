"""A job's event counts. They follow the streams' absolute counts, so no repeat can skew them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array, StreamState
from ticktrace_schemas.seen import SeenEvents

MAX_STREAMS = 100_000
_HEARTBEAT_COLUMNS = ["id", "rank", "events", "dropped", "state"]


@dataclass(slots=True)
class _StreamTotals:
    rank: int
    events: int = 0
    dropped: int = 0
    state: int = StreamState.RUNNING
    heard_at: float = 0.0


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
    step_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    resources: Array | None = None  # a value for each of `resources.COLUMNS`


class Totals:
    """Counts a job's events by rank."""

    def __init__(self, job: str, seen: SeenEvents, overflow: Counter[str]) -> None:
        """`seen` has the events that have been summarized."""
        self.ranks: dict[int, RankTotals] = {}
        self.max_ranks = 0
        self.now = 0.0
        self._job = job
        self._overflow = overflow
        self._seen = seen
        self._streams: dict[int, _StreamTotals] = {}
        self._ended: dict[int, None] = {}  # forgotten but for their ids, oldest first
        self._silent_before = 0.0

    def rank(self, number: int) -> RankTotals | None:
        """A rank's totals. A new rank gets some, unless there are `max_ranks` already."""
        totals = self.ranks.get(number)
        if not totals and len(self.ranks) < self.max_ranks:
            totals = RankTotals(since_ms=round(self.now * 1000), heard_at=self.now)
            self.ranks[number] = totals
        return totals

    def take(self, heartbeats: Batch, time_ms: int) -> None:
        """Takes the streams' counts, after the tally of the same events."""
        now = self.now
        reports = heartbeats.streams[_HEARTBEAT_COLUMNS].tolist()
        for stream_id, rank_number, events, dropped, state in reports:
            if state == StreamState.UNREPORTED:
                continue
            stream = self._streams.get(stream_id) or self._add_stream(
                stream_id, rank_number, events
            )
            if not stream:
                continue
            rank = self.ranks[stream.rank]
            rank.seen_ms = time_ms
            rank.heard_at = stream.heard_at = now
            if events > stream.events:
                rank.events += events - stream.events
                stream.events = events
            if dropped > stream.dropped:
                rank.dropped += dropped - stream.dropped
                stream.dropped = dropped
            if state > stream.state:
                stream.state = state

    def _add_stream(self, stream_id: int, rank_number: int, events: int) -> _StreamTotals | None:
        if stream_id in self._ended:
            return None
        rank = self.rank(rank_number)
        if not rank or len(self._streams) >= MAX_STREAMS:
            self._overflow["streams" if rank else "ranks"] += 1
            return None
        if self._skip_past(stream_id, events):
            rank.since_ms = max(round(self.now * 1000), rank.since_ms + 1)
        stream = self._streams[stream_id] = _StreamTotals(rank_number)
        return stream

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

    def stream_ids(self) -> set[str]:
        """The streams that it counts."""
        return {f"{stream_id:016x}" for stream_id in self._streams}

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
            flows = f"{name}/flows"  # `pair` sends old ones again.
            self._seen.skip(flows, self._seen.end_index(flows))
        return has_past
