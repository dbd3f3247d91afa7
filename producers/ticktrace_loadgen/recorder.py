"""Records the events of processes that run the same code, for several ranks and steps at once.

Arrays are by step and rank. Times are whole ns, as floats so that "never" can be infinity.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array, EventFlag, EventKind, StreamRole

_CALL_NS = 20_000  # that it takes to start an asynchronous collective


class Collective(NamedTuple):
    """One call of a collective, in each step."""

    name: str
    group: Array | int  # by rank: the number of its text
    seq: Array
    bytes: int


@dataclass(frozen=True)
class EventBlock:
    """The events of some steps. Each array has a row for each rank, in the order of their ends.

    A text is a number in the job's table, but a flow's `key` is the flow's own number.
    """

    role: StreamRole
    ranks: slice
    events: Array  # RAW_EVENT, without times
    starts: Array
    ends: Array


class _Event(NamedTuple):
    start: Array
    end: Array
    columns: dict[str, Any]


class Recorder:
    """The processes of one role on some ranks. Record each event when it ends, at `now`."""

    def __init__(self, role: StreamRole, ranks: slice, now: Array, texts: StringTable) -> None:
        self.role = role
        self.ranks = ranks
        self.began = now
        self.now = now
        self._texts = texts
        self._events: list[_Event] = []

    def spend(self, duration: Array | float) -> None:
        """Lets time pass."""
        self.now = self.now + duration

    @contextmanager
    def span(self, name: str, category: str, args: str = "") -> Iterator[None]:
        """Records a span around the time that passes in the block."""
        start = self.now
        yield
        self.add(name, category, start, args)

    def sample(self, kind: int, name: str, category: str, value: Array, args: str = "") -> None:
        """Records a counter or a probe."""
        bits = value.astype(np.float64).view(np.uint64)
        self.add(name, category, self.now, args, kind=kind, payload=bits)

    def flow_halves(self, kind: int, steps: Array, count: int) -> None:
        """Records the starts or the ends of each step's flows."""
        for position in range(count):
            number = steps * count + position
            payload = number if kind == EventKind.FLOW_END else 0
            flags = EventFlag.RANK_SCOPE
            self.add("batch", "flow", self.now, kind=kind, flags=flags, key=number, payload=payload)

    def call(self, collective: Collective, end: Array) -> None:
        """Records a synchronous collective, which blocks until `end`."""
        start = self.now
        self.now = end
        self._add_collective(collective, collective.name, "collective", start, "", 0)

    def call_and_wait(self, collectives: list[Collective], end: Array) -> None:
        """Records asynchronous collectives, and then a wait for each. All are done at `end`."""
        starts = [self.now + position * _CALL_NS for position in range(len(collectives))]
        self.spend(len(collectives) * _CALL_NS)
        for collective, start in zip(collectives, starts, strict=True):
            name = collective.name
            wait_start = self.now
            self.now = np.maximum(end, wait_start + _CALL_NS)
            self._add_collective(
                collective, name, "collective", start, ',"async":true', EventFlag.RANGE
            )
            self._add_collective(collective, f"wait {name}", "wait", wait_start, "", 0)

    def add(self, name: str, category: str, start: Array, args: str = "", **columns: Any) -> None:
        """Records an event that ends now. It is a span, unless `columns` has another `kind`."""
        texts = {"name": name, "category": category, "args": args}
        numbers = {column: self._texts(text) for column, text in texts.items()}
        self._events.append(_Event(start, self.now, {"kind": EventKind.SPAN} | numbers | columns))

    def block(self, steps: Array, origins: Array) -> EventBlock:
        """Returns what was recorded. `origins` has the job's time at which each step's is 0."""
        step_count, rank_count = self.now.shape
        by_event = np.zeros((step_count, len(self._events), rank_count), rows.RAW_EVENT)
        for position, event in enumerate(self._events):
            for column, values in event.columns.items():
                by_event[column][:, position] = values
        by_event["step"] = steps[:, None] if self.role == StreamRole.TRAINER else rows.NO_STEP
        events = by_event.reshape(-1, rank_count).T
        events["index"] = steps[0, 0] * len(self._events) + np.arange(events.shape[1])

        def in_job_time(times: list[Array]) -> Array:
            return np.asarray(np.stack(times, 1) + origins[:, None]).reshape(-1, rank_count).T

        starts = in_job_time([event.start for event in self._events])
        ends = in_job_time([event.end for event in self._events])
        return EventBlock(self.role, self.ranks, events, starts, ends)

    def _add_collective(
        self, call: Collective, name: str, category: str, start: Array, members: str, flags: int
    ) -> None:
        self.add(
            name,
            category,
            start,
            f'{{"dtype":"float32"{members}}}',
            flags=flags | EventFlag.SHORT_ARGS,
            group=call.group,
            seq=call.seq,
            bytes=call.bytes,
        )
