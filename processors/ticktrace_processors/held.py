"""What `pair` keeps of a record besides its rows of HALF, and the flows that it makes of that.

A start is held for the whole window, so it keeps only what a flow says of it: its time, its index
and its thread. An end keeps its whole event, but only until its verdict.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ticktrace_processors.halves import pick, start_ns
from ticktrace_processors.matcher import Pairs
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import (
    Array,
    EventFlag,
    EventKind,
    StreamState,
    concat_rows,
    positions_by_key,
)

# What counts as one half against the cap, of the events of ends and of the known threads.
_END_BYTES_PER_HALF = 256
_THREAD_BYTES_PER_HALF = 384
_SHRINK_RATIO = 8  # A few ends that go on waiting do not keep a batch so many times as large.


class KnownThreads:
    """Numbers the threads that flows start on, and keeps each one's rows and strings once."""

    def __init__(self) -> None:
        self.weight = 0  # what all of them count as against the cap
        self._numbers: dict[tuple[object, ...], int] = {}
        self._parts: list[Batch] = []  # Joined, they have one event of each thread, by its number.

    def number(self, batch: Batch, positions: Array) -> Array:
        """Returns the number of the thread of each of these events, and adds those that are new."""
        threads = batch.threads.take(batch.events["thread"][positions])
        streams = batch.streams.take(threads["stream"])
        texts = (streams["job"], streams["attempt"], streams["host"], threads["name"])
        numbers = (streams["id"], streams["rank"], threads["pid"], threads["tid"])
        columns = [*map(batch.texts, texts), *(column.tolist() for column in numbers)]
        identities = list(zip(*columns, strict=True))
        found = list(map(self._numbers.get, identities))
        if None in found:
            self._add(batch, dict(zip(identities, positions.tolist(), strict=True)))
            found = list(map(self._numbers.get, identities))
        return np.array(found, np.uint32)

    def events_on(self, numbers: Array) -> Batch:
        """Returns a batch with some event of each of these threads."""
        self._parts = [concat(self._parts)]
        return self._parts[0].select(numbers)

    def _add(self, batch: Batch, positions: dict[tuple[object, ...], int]) -> None:
        new_positions = []
        for identity, position in positions.items():
            if identity not in self._numbers:
                self._numbers[identity] = len(self._numbers)
                new_positions.append(position)
        part = batch.select(np.array(new_positions))
        self._parts.append(part)
        self.weight += part.size_bytes() // _THREAD_BYTES_PER_HALF


class WaitingEnds:
    """The events of one record's ends that have had no verdict."""

    def __init__(self, batch: Batch, places: Array) -> None:
        self.count = len(places)
        self.weight = max(self.count, batch.size_bytes() // _END_BYTES_PER_HALF)
        self.job = batch.job
        self._batch = batch
        self._places = np.arange(len(batch.events))  # where each of its events was in the record
        self._is_waiting = np.zeros(len(batch.events), bool)
        self._is_waiting[places] = True

    def take(self, places: Array) -> Batch:
        """Returns the events of these ends, which then wait no longer."""
        positions = self._places.searchsorted(places)
        taken = replace(self._batch, events=self._batch.events.take(positions))
        self._is_waiting[positions] = False
        self.count -= len(positions)
        if 0 < self.count * _SHRINK_RATIO < len(self._places):
            self._batch = self._batch.select(np.flatnonzero(self._is_waiting))
            self._places = self._places[self._is_waiting]
            self._is_waiting = np.ones(self.count, bool)
            self.weight = max(self.count, self._batch.size_bytes() // _END_BYTES_PER_HALF)
        return taken


@dataclass(slots=True)
class HeldRecord:
    """The halves of one record, which are let go together.

    A start's `place` is a number in `threads`, and an end's is its position in the record.
    """

    expires_ms: int
    start_count: int
    start_weight: int  # of its starts, and of the threads that they were the first on
    threads: KnownThreads
    ends: WaitingEnds | None

    @property
    def weight(self) -> int:
        """What it counts as against the cap."""
        return max(self.start_weight + (self.ends.weight if self.ends else 0), 1)


class FlowBuilder:
    """Gathers pairs while their records are held, and makes one batch of all their flows."""

    def __init__(self) -> None:
        # The ends' events and their starts' rows of HALF, by the threads that the starts refer to.
        self._pairs: dict[KnownThreads, list[tuple[Batch, Array]]] = {}

    def add(self, pairs: Pairs, records: Mapping[int, HeldRecord]) -> int:
        """Takes the ends out of their records, given by offset. Returns the weight now freed."""
        freed_weight = 0
        for threads, starts, ends in _by_threads(pairs, records):
            for offset, positions in positions_by_key(ends["offset"]).items():
                record = records[offset]
                assert record.ends
                freed_weight += record.weight
                events = record.ends.take(ends["place"][positions])
                if not record.ends.count:
                    record.ends = None
                freed_weight -= record.weight
                self._pairs.setdefault(threads, []).append((events, pick(starts, positions)))
        return freed_weight

    def take_batches(self) -> list[Batch]:
        """Returns the flows of the pairs that were added since the last call."""
        batches = [_flow_batch(threads, pairs) for threads, pairs in self._pairs.items()]
        self._pairs = {}
        return batches


def _by_threads(
    pairs: Pairs, records: Mapping[int, HeldRecord]
) -> Iterator[tuple[KnownThreads, Array, Array]]:
    """Yields the starts that refer to the same known threads, and their ends."""
    start_offsets = pairs.starts["offset"]
    offsets_by_threads: dict[KnownThreads, list[int]] = {}
    for offset in set(start_offsets.tolist()):
        offsets_by_threads.setdefault(records[offset].threads, []).append(offset)
    for threads, offsets in offsets_by_threads.items():
        if len(offsets_by_threads) == 1:
            yield threads, pairs.starts, pairs.ends
        else:
            is_theirs = np.isin(start_offsets.astype(np.int64), offsets)
            yield threads, pick(pairs.starts, is_theirs), pick(pairs.ends, is_theirs)


def _flow_batch(threads: KnownThreads, pairs: list[tuple[Batch, Array]]) -> Batch:
    """Makes a batch with a flow for each pair, in the order of the flows' identities."""
    starts = concat_rows([starts for _, starts in pairs])
    batch = concat([*(ends for ends, _ in pairs), threads.events_on(starts["place"].astype(int))])
    batch.streams["state"] = StreamState.UNREPORTED
    count = len(starts)
    stream_ids = batch.per_event(batch.streams["id"])
    order = np.lexsort((batch.events["index"][:count], stream_ids[:count]))
    starts = pick(starts, order)
    ends = batch.events.take(order)
    latencies_ns = ends["start_ns"] - start_ns(starts)
    flows = ends.replace(
        kind=np.full(count, EventKind.FLOW),
        index=ends["link"],
        link=starts["index"],
        start_ns=start_ns(starts),
        duration_ns=latencies_ns,
        peer_thread=batch.events["thread"][count + order],
        flags=np.where(latencies_ns < 0, EventFlag.SKEWED, 0),
    )
    return replace(batch, events=flows)
