"""`halves` to `timeline`: joins each flow's end to its start.

What this holds is a cache of the log. It commits the oldest offset that it holds, and a successor
rebuilds by reading from there. Flows emitted again keep their identity, so sinks drop them.

An outage must not use up the window of a half whose partner is only waiting somewhere. So a long
silence of the log counts as a short one, and halves are let go only when a sweep has come back
through `raw`, which shows that `convert` has passed on all that was there.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ticktrace_processors import routing
from ticktrace_processors.halves import halves_in, pick
from ticktrace_processors.held import FlowBuilder, HeldRecord, KnownThreads, WaitingEnds
from ticktrace_processors.matcher import Matcher, Pairs
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.messages import EVERY_JOB, BarrierTracker, Flush, Sweep, Tick
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import EventKind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic

# Letting go passes over all that is held, so at the cap it makes room for more than one record.
_EVICTED_SHARE_OF_CAP = 1 / 32
_KNOWN_THREADS_SHARE_OF_CAP = 1 / 4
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


@dataclass
class _PartitionState:
    """What is held of one partition of `halves`, and that partition's time."""

    matcher: Matcher
    flows: FlowBuilder  # which all partitions share
    held: OrderedDict[int, HeldRecord] = field(default_factory=OrderedDict)  # by rising offset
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
        return max(next(iter(self.held.values())).expires_ms, self.earliest_sweep_ms)

    def tick_interval_seconds(self) -> float:
        """Returns how long the partition may be idle before a verdict or a sweep needs the time."""
        due_ms = self.sweep_due_ms
        verdict_due_ms = self.matcher.next_due_ms()
        if verdict_due_ms:
            due_ms = min(due_ms, verdict_due_ms)
        seconds = (due_ms - self.now_ms) / 1000
        return min(max(seconds, _MIN_TICK_SECONDS), _MAX_TICK_SECONDS)

    def keep_flows(self, pairs: Pairs | None) -> None:
        """Keeps the matcher's verdicts, if it has given any, for the next outputs."""
        if pairs:
            self.weight -= self.flows.add(pairs, self.held)

    def release_below(self, offset: int) -> None:
        """Lets go of the halves of the records below an offset."""
        self.keep_flows(self.matcher.release(offset))
        while self.held and next(iter(self.held)) < offset:
            _, oldest = self.held.popitem(last=False)
            self.weight -= oldest.weight

    def evict(self, max_weight: int) -> int:
        """Lets go of the oldest records, down to this weight. Returns how many halves they held."""
        weight = self.weight
        half_count = 0
        first_kept = 0
        for offset, record in self.held.items():
            if weight <= max_weight:
                break
            weight -= record.weight
            half_count += record.start_count + (record.ends.count if record.ends else 0)
            first_kept = offset + 1
        self.release_below(first_kept)
        return half_count

    def skip_grace(self, job: str) -> None:
        """Gives a verdict at once to the waiting ends of one job, or of EVERY_JOB."""
        offsets = [
            offset
            for offset, record in self.held.items()
            if record.ends and job in (EVERY_JOB, record.ends.job)
        ]
        self.keep_flows(
            self.matcher.skip_grace(lambda ends: np.isin(ends["offset"].astype(int), offsets))
        )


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
        self._threads = KnownThreads()
        self._flows = FlowBuilder()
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
                state.release_below(message.offset)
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
        return next(iter(state.held), None) if state else None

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
            matcher = Matcher(grace_ms, self._unpaired)
            self._states[partition] = _PartitionState(matcher, self._flows)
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
        state.keep_flows(state.matcher.advance(state.now_ms))

    def _hold(self, state: _PartitionState, delivery: Delivery, batch: Batch) -> None:
        """Holds a batch's halves, and evicts the oldest records if that exceeds the cap."""
        max_halves = self._limits.max_halves
        if self._threads.weight > max_halves * _KNOWN_THREADS_SHARE_OF_CAP:
            self._threads = KnownThreads()  # The old ones go with the last record that needs them.
        halves = halves_in(batch, delivery.offset, delivery.is_repeat)
        start_positions = np.flatnonzero(batch.events["kind"] == EventKind.FLOW_START)
        end_positions = np.flatnonzero(batch.events["kind"] == EventKind.FLOW_END)
        starts = pick(halves, start_positions)
        known_weight = self._threads.weight
        starts["place"] = self._threads.number(batch, start_positions)
        state.matcher.add(starts, pick(halves, end_positions), state.now_ms)

        record = HeldRecord(
            expires_ms=state.now_ms + self._window_ms,
            start_count=len(starts),
            start_weight=len(starts) + self._threads.weight - known_weight,
            threads=self._threads,
            ends=WaitingEnds(batch, end_positions) if len(end_positions) else None,
        )
        state.held[delivery.offset] = record
        state.weight += record.weight
        if state.weight > max_halves:
            evicted = state.evict(max_halves - int(max_halves * _EVICTED_SHARE_OF_CAP))
            if not delivery.is_repeat:
                self._evicted += evicted

    def _forward_flush(self, flush: Flush, from_partition: int) -> list[Output]:
        flush = replace(flush, part=from_partition, parts=self._halves_partitions)
        partitions = range(self._timeline_partitions)
        return [Output(Topic.TIMELINE, partition, flush) for partition in partitions]

    def _start_sweep(self, state: _PartitionState, delivery: Delivery) -> list[Output]:
        """Sends a sweep through `raw`, for the records whose window is over."""
        interval_ms = max(self._window_ms // _SWEEPS_PER_WINDOW, _MIN_SWEEP_INTERVAL_MS)
        state.earliest_sweep_ms = state.now_ms + interval_ms
        unexpired = (
            offset for offset, record in state.held.items() if record.expires_ms > state.now_ms
        )
        sweep = Sweep(delivery.partition, offset=next(unexpired, delivery.offset + 1))
        return [Output(Topic.RAW, partition, sweep) for partition in range(self._raw_partitions)]

    def _take_flows(self) -> list[Output]:
        """Turns the pairs that the matchers have made since the last call into outputs."""
        return [
            output
            for batch in self._flows.take_batches()
            for output in routing.to_timeline(batch, self._timeline_partitions)
        ]
