"""`halves` to `timeline`: joins each flow's end to its start.

What this holds is a cache of the log. It commits the oldest offset that it holds, and a successor
rebuilds by reading from there. Flows emitted again keep their identity, so sinks drop them.

An outage must not use up the window of a half whose partner is only waiting somewhere. So a long
silence of the log counts as a short one, and halves are let go only when a sweep has come back
through `raw`, which shows that `convert` has passed on all that was there.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ticktrace_processors import routing
from ticktrace_processors.matcher import Half, Matcher
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.messages import EVERY_JOB, BarrierTracker, Flush, Sweep, Tick
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array, EventFlag, EventKind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic

_BYTES_PER_HALF = 256  # Long keys count as several halves against the cap.
_MIN_TICK_SECONDS = 0.1
_MAX_TICK_SECONDS = 10.0
_MAX_SILENCE_MS = 15_000  # While anything is held, ticks keep a working log less silent than this.
_SWEEPS_PER_WINDOW = 10
_MIN_SWEEP_INTERVAL_MS = 1000


@dataclass(frozen=True)
class PairLimits:
    """How long `pair` waits for halves, and how many it holds."""

    grace_seconds: float  # how long an end waits for a better start, once it has one
    window_seconds: float  # how long a half is held
    max_halves: int  # for each partition
    # False where workers run only now and then. A silence before this worker's start is then no
    # outage, and counts in full.
    always_on: bool = True


@dataclass(slots=True)
class _HeldRecord:
    """The halves of one record, which are let go together."""

    offset: int
    expires_ms: int
    weight: int  # what it counts as against `max_halves`
    halves: list[Half]


@dataclass
class _PartitionState:
    """What is held of one partition of `halves`, and that partition's time."""

    matcher: Matcher
    held: deque[_HeldRecord] = field(default_factory=deque)  # oldest first
    barriers: BarrierTracker = field(default_factory=BarrierTracker)
    weight: int = 0  # of all that is held
    last_append_ms: int = 0  # the last record's append time
    is_replaying: bool = False  # whether that record was a repeat
    now_ms: int = 0  # It advances with the append time, but not through an outage.
    earliest_sweep_ms: int = 0
    last_active_at: float = 0.0  # on this machine's monotonic clock, which only times the ticks

    @property
    def sweep_due_ms(self) -> int:
        """When the next sweep is due. Only for a partition that holds something."""
        return max(self.held[0].expires_ms, self.earliest_sweep_ms)

    def tick_interval_seconds(self) -> float:
        """Returns how long the partition may be idle before a verdict or a sweep needs the time."""
        due_ms = self.sweep_due_ms
        verdict_due_ms = self.matcher.next_due_ms()
        if verdict_due_ms:
            due_ms = min(due_ms, verdict_due_ms)
        seconds = (due_ms - self.now_ms) / 1000
        return min(max(seconds, _MIN_TICK_SECONDS), _MAX_TICK_SECONDS)

    def release_oldest(self) -> None:
        """Lets go of the oldest record's halves."""
        oldest = self.held.popleft()
        self.weight -= oldest.weight
        self.matcher.release(oldest.halves)

    def skip_grace(self, job: str) -> None:
        """Gives a verdict at once to the waiting ends of one job, or of EVERY_JOB."""
        self.matcher.skip_grace(lambda end: job == EVERY_JOB or job == end.job)


class Pair(Stage):
    """Holds the halves of flows for a while, and sends each pair to `timeline` as one flow."""

    name = "pair"
    topic = Topic.HALVES

    def __init__(
        self,
        raw_partitions: int,
        halves_partitions: int,
        timeline_partitions: int,
        limits: PairLimits,
    ) -> None:
        self._raw_partitions = raw_partitions
        self._halves_partitions = halves_partitions
        self._timeline_partitions = timeline_partitions
        self._limits = limits
        self._window_ms = round(limits.window_seconds * 1000)
        self._states: dict[int, _PartitionState] = {}
        self._unpaired: Counter[str] = Counter()
        self._evicted = 0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """Takes in halves, ticks and barriers. Returns the flows now decided, and then barriers."""
        barriers: list[Output] = []
        for delivery in deliveries:
            state = self._state_of(delivery.partition)
            message = delivery.message
            self._advance_time(state, delivery)
            if isinstance(message, Batch):
                self._hold(state, delivery, message)
            elif isinstance(message, Sweep) and state.barriers.completes(message):
                while state.held and state.held[0].offset < message.offset:
                    state.release_oldest()
            elif isinstance(message, Flush) and state.barriers.completes(message):
                state.skip_grace(message.job)
                if not delivery.is_repeat:
                    barriers += self._forward_flush(message, delivery.partition)
            if state.held and state.sweep_due_ms <= state.now_ms and not delivery.is_repeat:
                barriers += self._start_sweep(state, delivery)
        return self._take_flows() + barriers

    def poll(self) -> list[Output]:
        """Sends a tick to each idle partition that needs one: only records bring the log's time."""
        ticks = []
        for partition, state in self._states.items():
            now = time.monotonic()
            if state.held and now - state.last_active_at >= state.tick_interval_seconds():
                state.last_active_at = now
                ticks.append(Output(Topic.HALVES, partition, Tick()))
        return ticks

    def drain(self) -> list[Output]:
        """Pairs every end that has a start, without waiting for its grace period."""
        for state in self._states.values():
            state.skip_grace(EVERY_JOB)
        return self._take_flows()

    def oldest_held_offset(self, partition: int) -> int | None:
        """Returns the offset of the oldest record whose halves are held."""
        state = self._states.get(partition)
        return state.held[0].offset if state and state.held else None

    def revoke(self, partition: int) -> None:
        """Forgets a partition's halves, which its next owner reads again."""
        self._states.pop(partition, None)

    def samples(self) -> Iterator[Sample]:
        """Yields how many halves are held, were evicted at the cap, and stayed unpaired."""
        held_weight = sum(state.weight for state in list(self._states.values()))
        yield Sample(metrics.HALVES_HELD, (), held_weight)
        yield Sample(metrics.HALVES_EVICTED, (), self._evicted)
        for side in ("start", "end"):
            yield Sample(metrics.HALVES_UNPAIRED, (side,), self._unpaired[side])

    def _state_of(self, partition: int) -> _PartitionState:
        if partition not in self._states:
            grace_ms = round(self._limits.grace_seconds * 1000)
            self._states[partition] = _PartitionState(Matcher(grace_ms, self._unpaired))
        return self._states[partition]

    def _advance_time(self, state: _PartitionState, delivery: Delivery) -> None:
        """Moves the partition's time on to a record's, and gives the verdicts that fall due."""
        silence_ms = max(delivery.time_ms - state.last_append_ms, 0)
        is_between_runs = state.is_replaying and not self._limits.always_on
        if not is_between_runs:
            silence_ms = min(silence_ms, _MAX_SILENCE_MS)
        state.now_ms += silence_ms
        state.last_append_ms = delivery.time_ms
        state.is_replaying = delivery.is_repeat
        state.last_active_at = time.monotonic()
        state.matcher.advance(state.now_ms)

    def _hold(self, state: _PartitionState, delivery: Delivery, batch: Batch) -> None:
        """Holds a batch's halves, and evicts the oldest records if that exceeds the cap."""
        halves = _halves_in(batch, is_repeat=delivery.is_repeat)
        for half in halves:
            state.matcher.add(half, state.now_ms)
        weight = max(len(halves), batch.size_bytes() // _BYTES_PER_HALF, 1)
        expires_ms = state.now_ms + self._window_ms
        state.held.append(_HeldRecord(delivery.offset, expires_ms, weight, halves))
        state.weight += weight
        while state.weight > self._limits.max_halves:
            if not delivery.is_repeat:
                self._evicted += len(state.held[0].halves)
            state.release_oldest()

    def _forward_flush(self, flush: Flush, from_partition: int) -> list[Output]:
        flush = replace(flush, part=from_partition, parts=self._halves_partitions)
        partitions = range(self._timeline_partitions)
        return [Output(Topic.TIMELINE, partition, flush) for partition in partitions]

    def _start_sweep(self, state: _PartitionState, delivery: Delivery) -> list[Output]:
        """Sends a sweep through `raw`, for the records whose window is over."""
        interval_ms = max(self._window_ms // _SWEEPS_PER_WINDOW, _MIN_SWEEP_INTERVAL_MS)
        state.earliest_sweep_ms = state.now_ms + interval_ms
        unexpired = (record.offset for record in state.held if record.expires_ms > state.now_ms)
        sweep = Sweep(delivery.partition, offset=next(unexpired, delivery.offset + 1))
        return [Output(Topic.RAW, partition, sweep) for partition in range(self._raw_partitions)]

    def _take_flows(self) -> list[Output]:
        """Turns the pairs that the matchers have made since the last call into outputs."""
        pairs = []
        for state in self._states.values():
            pairs += state.matcher.pairs
            state.matcher.pairs.clear()
        if not pairs:
            return []
        return list(routing.to_timeline(_flow_batch(pairs), self._timeline_partitions))


def _halves_in(batch: Batch, is_repeat: bool) -> list[Half]:
    events = batch.events
    is_relay = (events["flags"] & EventFlag.RELAY) > 0
    orders = zip(
        events["start_ns"].tolist(),
        is_relay.tolist(),
        batch.per_event(batch.streams["id"]).tolist(),
        events["index"].tolist(),
        strict=True,
    )
    by_row = zip(routing.flow_keys(batch), events["kind"].tolist(), orders, strict=True)
    return [
        Half(key, kind == EventKind.FLOW_END, order, batch, row, is_repeat)
        for row, (key, kind, order) in enumerate(by_row)
        if kind in (EventKind.FLOW_START, EventKind.FLOW_END)
    ]


def _flow_batch(pairs: list[tuple[Half, Half]]) -> Batch:
    """Makes a batch with a flow for each pair, in the order of the flows' identities."""
    pairs.sort(key=_stream_and_index_of_end)
    batch, positions = _gather([half for pair in pairs for half in pair])
    starts = batch.events.take(positions[0::2])
    ends = batch.events.take(positions[1::2])
    latencies_ns = ends["start_ns"] - starts["start_ns"]
    flows = ends.replace(
        kind=np.full(len(ends), EventKind.FLOW),
        index=ends["link"],
        link=starts["index"],
        start_ns=starts["start_ns"],
        duration_ns=latencies_ns,
        peer_thread=starts["thread"],
        flags=np.where(latencies_ns < 0, EventFlag.SKEWED, 0),
    )
    return replace(batch, events=flows)


def _stream_and_index_of_end(pair: tuple[Half, Half]) -> tuple[int, int]:
    _, end = pair
    return end.order[2:]


def _gather(halves: list[Half]) -> tuple[Batch, Array]:
    """Copies halves out of their batches into one, and also returns the position of each in it."""
    numbers_by_batch: dict[Batch, list[int]] = {}
    for number, half in enumerate(halves):
        numbers_by_batch.setdefault(half.batch, []).append(number)
    parts = [
        batch.select(np.array([halves[number].row for number in numbers]))
        for batch, numbers in numbers_by_batch.items()
    ]
    numbers_as_gathered = np.concatenate(list(numbers_by_batch.values()))
    return concat(parts), np.argsort(numbers_as_gathered)
