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
from ticktrace_schemas.messages import EVERY_JOB, Barriers, Flush, Sweep, Tick
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array, Flag, Kind
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic

_BYTES_PER_HALF = 256  # Long keys count as several halves against the cap.
_TICK_SECONDS = (0.1, 10.0)
_LONGEST_SILENCE_MS = 15_000  # While anything is held, ticks keep a working log less silent.
_SWEEPS_PER_WINDOW = 10


@dataclass(frozen=True)
class Limits:
    grace_seconds: float
    window_seconds: float
    max_halves: int  # for each partition
    # False where workers run only now and then, so that a silence before this one's start is rest.
    always_on: bool = True


@dataclass(slots=True)
class _Held:
    offset: int
    until_ms: int
    weight: int
    halves: list[Half]


@dataclass
class _Partition:
    matcher: Matcher
    held: deque[_Held] = field(default_factory=deque)
    barriers: Barriers = field(default_factory=Barriers)
    weight: int = 0
    log_ms: int = 0  # the last record's append time
    replaying: bool = False  # whether that record was a repeat
    now_ms: int = 0  # advances with that, but not through an outage
    sweep_ms: int = 0  # the earliest time for another sweep
    active_at: float = 0.0  # on this machine's monotonic clock, which only times the ticks

    @property
    def sweep_due_ms(self) -> int:
        return max(self.held[0].until_ms, self.sweep_ms)


class Pair(Stage):
    stage, topic = "pair", Topic.HALVES

    def __init__(self, raw: int, halves: int, timeline: int, limits: Limits) -> None:
        """`raw`, `halves` and `timeline` are the topics' partition counts."""
        self._raw, self._halves, self._timeline, self._limits = raw, halves, timeline, limits
        self._window_ms = round(limits.window_seconds * 1000)
        self._partitions: dict[int, _Partition] = {}
        self._unpaired: Counter[str] = Counter()
        self._evicted = 0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        barriers: list[Output] = []
        for delivery in deliveries:
            state, message = self._state(delivery.partition), delivery.message
            self._advance(state, delivery)
            if isinstance(message, Batch):
                self._hold(state, delivery, message)
            elif isinstance(message, Sweep) and state.barriers.completes(message):
                while state.held and state.held[0].offset < message.offset:
                    self._release_oldest(state)
            elif isinstance(message, Flush) and state.barriers.completes(message):
                self._skip_grace(state, message.job)
                if not delivery.repeat:
                    flush = replace(message, part=delivery.partition, parts=self._halves)
                    barriers += (Output(Topic.TIMELINE, n, flush) for n in range(self._timeline))
            if state.held and state.sweep_due_ms <= state.now_ms and not delivery.repeat:
                barriers += self._sweep(state, delivery)
        return self._flows() + barriers

    def poll(self) -> list[Output]:
        """The log's time comes only with records, so an idle partition gets a tick when due."""
        ticks, (soonest, latest) = [], _TICK_SECONDS
        for number, state in self._partitions.items():
            if state.held:
                due_ms = min(state.matcher.next_due_ms() or 1 << 62, state.sweep_due_ms)
                wait = min(max((due_ms - state.now_ms) / 1000, soonest), latest)
                if time.monotonic() - state.active_at >= wait:
                    state.active_at = time.monotonic()
                    ticks.append(Output(Topic.HALVES, number, Tick()))
        return ticks

    def drain(self) -> list[Output]:
        for state in self._partitions.values():
            state.matcher.skip_grace(lambda end: True)
        return self._flows()

    def held(self, partition: int) -> int | None:
        state = self._partitions.get(partition)
        return state.held[0].offset if state and state.held else None

    def revoke(self, partition: int) -> None:
        self._partitions.pop(partition, None)

    def samples(self) -> Iterator[Sample]:
        held = sum(state.weight for state in list(self._partitions.values()))
        yield Sample(metrics.HALVES_HELD, (), held)
        yield Sample(metrics.HALVES_EVICTED, (), self._evicted)
        for half in ("start", "end"):
            yield Sample(metrics.HALVES_UNPAIRED, (half,), self._unpaired[half])

    def _state(self, partition: int) -> _Partition:
        if partition not in self._partitions:
            grace_ms = round(self._limits.grace_seconds * 1000)
            self._partitions[partition] = _Partition(Matcher(grace_ms, self._unpaired))
        return self._partitions[partition]

    def _advance(self, state: _Partition, delivery: Delivery) -> None:
        silence_ms = max(delivery.time_ms - state.log_ms, 0)
        is_rest = state.replaying and not self._limits.always_on
        state.now_ms += silence_ms if is_rest else min(silence_ms, _LONGEST_SILENCE_MS)
        state.log_ms, state.replaying = delivery.time_ms, delivery.repeat
        state.active_at = time.monotonic()
        state.matcher.advance(state.now_ms)

    def _hold(self, state: _Partition, delivery: Delivery, batch: Batch) -> None:
        events = batch.events
        ids = batch.for_each_event(batch.streams["id"])
        order = events["start_ns"], events["flags"] & Flag.RELAY > 0, ids, events["index"]
        orders = zip(*(column.tolist() for column in order), strict=True)
        each = zip(routing.flow_keys(batch), events["kind"].tolist(), orders, strict=True)
        halves = [
            Half(key, kind == Kind.FLOW_END, order, batch, row, delivery.repeat)
            for row, (key, kind, order) in enumerate(each)
            if kind in (Kind.FLOW_START, Kind.FLOW_END)
        ]
        for half in halves:
            state.matcher.add(half, state.now_ms)
        weight = max(len(halves), batch.size() // _BYTES_PER_HALF, 1)
        state.held.append(_Held(delivery.offset, state.now_ms + self._window_ms, weight, halves))
        state.weight += weight
        while state.weight > self._limits.max_halves:
            self._evicted += 0 if delivery.repeat else len(state.held[0].halves)
            self._release_oldest(state)

    def _sweep(self, state: _Partition, delivery: Delivery) -> list[Output]:
        state.sweep_ms = state.now_ms + max(self._window_ms // _SWEEPS_PER_WINDOW, 1000)
        recent = (held.offset for held in state.held if held.until_ms > state.now_ms)
        sweep = Sweep(delivery.partition, next(recent, delivery.offset + 1))
        return [Output(Topic.RAW, n, sweep) for n in range(self._raw)]

    @staticmethod
    def _release_oldest(state: _Partition) -> None:
        oldest = state.held.popleft()
        state.weight -= oldest.weight
        state.matcher.release(oldest.halves)

    @staticmethod
    def _skip_grace(state: _Partition, job: str) -> None:
        state.matcher.skip_grace(lambda end: job in (EVERY_JOB, end.key[0]))

    def _flows(self) -> list[Output]:
        pairs = []
        for state in self._partitions.values():
            pairs += state.matcher.pairs
            state.matcher.pairs.clear()
        if not pairs:
            return []
        return list(routing.to_timeline(_join(pairs), self._timeline))


def _join(pairs: list[tuple[Half, Half]]) -> Batch:
    """A flow row for each pair, in the order of its identity."""
    pairs.sort(key=lambda pair: pair[1].order[2:])
    batch, at = _gather([half for pair in pairs for half in pair])
    starts, ends = batch.events.take(at[0::2]), batch.events.take(at[1::2])
    latencies = ends["start_ns"] - starts["start_ns"]
    flows = ends.replace(
        kind=np.full(len(ends), Kind.FLOW),
        index=ends["link"],
        link=starts["index"],
        start_ns=starts["start_ns"],
        duration_ns=latencies,
        peer_thread=starts["thread"],
        flags=np.where(latencies < 0, Flag.SKEWED, 0),
    )
    return replace(batch, events=flows)


def _gather(halves: list[Half]) -> tuple[Batch, Array]:
    """One batch with these halves, and the position of each in it."""
    by_source: dict[Batch, list[int]] = {}
    for number, half in enumerate(halves):
        by_source.setdefault(half.source, []).append(number)
    parts = [
        source.select(np.array([halves[number].row for number in numbers]))
        for source, numbers in by_source.items()
    ]
    return concat(parts), np.argsort(np.concatenate(list(by_source.values())))
