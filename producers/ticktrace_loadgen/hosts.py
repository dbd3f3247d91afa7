"""Turns a simulated job into the raw batches that its hosts' shippers would send."""

from collections.abc import Iterator

import numpy as np

from ticktrace_loadgen.job import NEVER, SimulatedJob, StepEvent
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, EventKind, StreamRole, StreamState

_FIRST_TICK = 10**16
_TICKS_PER_NS = 3
_FIRST_PID = 1000
_TEXT_COLUMNS = ("name", "category", "args", "key")
# Each batch's strings begin with the empty one and these.
_JOB_STRING = 1
_ATTEMPT_STRING = 2
_HOST_STRING = 3
_THREAD_STRING = 4
# NumPy copies plain bytes far faster than it does structured rows.
_EVENT_BYTES = f"V{rows.RAW_EVENT.itemsize}"


class SimulatedHosts:
    """The hosts of a simulated job, each with `host_ranks` ranks."""

    def __init__(
        self, job: SimulatedJob, name: str, attempt: str, host_ranks: int, start_ns: int
    ) -> None:
        ranks = job.shape.ranks
        self._job = job
        self._name = name
        self._attempt = attempt
        self._start_ns = start_ns
        self._ranks_of_host = [slice(i, i + host_ranks) for i in range(0, ranks, host_ranks)]
        self._streams = _streams(ranks, host_ranks, start_ns)
        self._texts = StringTable()
        # With a row for each rank: the events that some rank has yet to send, and when each ends.
        self._pending = np.zeros((ranks, 0), rows.RAW_EVENT)
        self._pending_ends = np.zeros((ranks, 0), int)
        self._first_pending_index = 0
        self._flow_ends = 0

    def __len__(self) -> int:
        return len(self._ranks_of_host)

    @property
    def events(self) -> int:
        """How many events all batches so far have had."""
        return int(self._streams["events"].sum())

    def batches(self, hosts: range, ns: int, is_last: bool) -> Iterator[tuple[int, Batch]]:
        """Each of these hosts with its batch at this time of the job, which never goes back."""
        while self._job.now.min() <= ns:
            self._forget_sent()
            self._add_step()
        texts = self._texts.table()
        for host in hosts:
            yield host, self._batch(host, ns, is_last, texts)

    def _forget_sent(self) -> None:
        """Lets go of what all ranks have sent, and of its texts: each step has new arguments."""
        sent = int(self._streams["events"].min()) - self._first_pending_index
        self._pending = self._pending[:, sent:]
        self._pending_ends = self._pending_ends[:, sent:]
        self._first_pending_index += sent
        old_texts = self._texts.table()
        self._texts = StringTable()
        for column in _TEXT_COLUMNS:
            codes = self._pending[column][0].tolist()
            self._pending[column] = [self._texts(old_texts[code]) for code in codes]

    def _add_step(self) -> None:
        number = self._job.steps
        step = self._job.next_step()
        ends = np.stack([event.end for event in step], axis=1)
        events = np.zeros(ends.shape, rows.RAW_EVENT)
        next_index = self._first_pending_index + self._pending.shape[1]
        events["index"] = next_index + np.arange(len(step))
        events["step"] = number
        events["start"] = _ticks(np.stack([event.start for event in step], axis=1))
        events["payload"] = _ticks(ends)
        for column in ("name", "category", "args"):
            events[column] = [self._texts(getattr(event, column)) for event in step]
        events["kind"] = [event.kind for event in step]
        events["flags"] = [event.flags for event in step]
        self._set_other_payloads(events, step)

        joined = np.concatenate([self._pending.view(_EVENT_BYTES), events.view(_EVENT_BYTES)], 1)
        self._pending = joined.view(rows.RAW_EVENT)
        self._pending_ends = np.c_[self._pending_ends, ends]

    def _set_other_payloads(self, events: Array, step: list[StepEvent]) -> None:
        """A flow's half has its key and the count of ends, and a probe its value."""
        for column, event in enumerate(step):
            if event.kind in (EventKind.FLOW_START, EventKind.FLOW_END):
                events["key"][:, column] = events["args"][0, column]
                events["payload"][:, column] = self._flow_ends
                if event.kind == EventKind.FLOW_END:
                    self._flow_ends += 1
            elif event.kind == EventKind.PROBE:
                events["payload"][:, column] = np.asarray(event.value).view(np.uint64)

    def _batch(self, host: int, ns: int, is_last: bool, texts: list[str]) -> Batch:
        ranks = self._ranks_of_host[host]
        streams = self._streams[ranks]
        pending = self._pending[ranks]
        is_dead = self._job.died_at[ranks] <= ns
        alive_until = np.minimum(ns, self._job.died_at[ranks])[:, None]

        is_unsent = pending["index"] >= streams["events"][:, None]
        has_ended = is_unsent & (self._pending_ends[ranks] <= alive_until)
        has_begun = is_unsent & (pending["start"] <= _ticks(alive_until))
        is_open = has_begun & ~has_ended & (pending["kind"] == EventKind.SPAN)
        is_open[is_dead | is_last] = False

        streams["events"] += has_ended.sum(axis=1).astype(np.uint64)
        streams["step"] = np.where(is_open, pending["step"], rows.NO_STEP).max(axis=1)
        streams["seen_ns"] = self._start_ns + alive_until[:, 0]
        streams["state"] = StreamState.FINISHED if is_last else StreamState.RUNNING
        streams["state"][is_dead] = StreamState.DEAD

        events = _events_to_send(pending, has_ended, is_open)
        strings = ["", self._name, self._attempt, f"host-{host}", "MainThread", *texts[1:]]
        return Batch(
            strings, streams.copy(), _threads(streams), Columns.of(events), self._anchors()
        )

    def _anchors(self) -> Array:
        anchor = {
            "tick": _FIRST_TICK,
            "wall_ns": self._start_ns,
            "rate_ns": 1,
            "rate_ticks": _TICKS_PER_NS,
        }
        return rows.single_row(rows.ANCHOR, anchor)


def _streams(ranks: int, host_ranks: int, start_ns: int) -> Array:
    streams = np.zeros(ranks, rows.STREAM)
    streams["id"] = np.random.default_rng().integers(1 << 63, size=ranks)
    streams["job"] = _JOB_STRING
    streams["attempt"] = _ATTEMPT_STRING
    streams["host"] = _HOST_STRING
    streams["rank"] = np.arange(ranks)
    streams["world_size"] = ranks
    streams["pid"] = _FIRST_PID + np.arange(ranks) % host_ranks
    streams["role"] = StreamRole.TRAINER
    streams["state"] = StreamState.RUNNING
    streams["started_ns"] = start_ns
    streams["origin_ns"] = start_ns
    return streams


def _threads(streams: Array) -> Array:
    threads = np.zeros(len(streams), rows.THREAD)
    threads["stream"] = np.arange(len(streams))
    threads["name"] = _THREAD_STRING
    threads["pid"] = streams["pid"]
    threads["tid"] = streams["pid"]
    return threads


def _events_to_send(pending: Array, has_ended: Array, is_open: Array) -> Array:
    """A host's finished events and open spans, as one flat array."""
    is_sent = has_ended | is_open
    events: Array = pending.view(_EVENT_BYTES)[is_sent].view(rows.RAW_EVENT)
    events["thread"] = np.nonzero(is_sent)[0]
    open_spans = is_open[is_sent]
    events["kind"][open_spans] = EventKind.OPEN
    events["index"][open_spans] = 0
    events["payload"][open_spans] = 0
    for column in _TEXT_COLUMNS:  # The batch's own strings go between the empty one and the rest.
        events[column] = np.where(events[column] > 0, events[column] + _THREAD_STRING, 0)
    return events


def _ticks(ns: Array) -> Array:
    return np.asarray(_FIRST_TICK + np.minimum(ns, NEVER) * _TICKS_PER_NS).astype(np.uint64)
