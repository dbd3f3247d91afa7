"""Turns a simulated job into the raw batches that its hosts' shippers would send."""

from collections.abc import Iterator

import numpy as np

from ticktrace_loadgen.job import NEVER, SimulatedJob
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, Kind, Role, State

_FIRST_TICK, _TICKS_PER_NS = 10**16, 3


class SimulatedHosts:
    def __init__(
        self, job: SimulatedJob, name: str, attempt: str, host_ranks: int, start_ns: int
    ) -> None:
        self._job, self._names, self._start_ns = job, (name, attempt), start_ns
        ranks = job.shape.ranks
        self._ranks = [slice(at, min(at + host_ranks, ranks)) for at in range(0, ranks, host_ranks)]
        self._streams = streams = np.zeros(ranks, rows.STREAM)
        streams["id"] = np.random.default_rng().integers(1 << 63, size=ranks)
        streams["rank"], streams["world_size"] = np.arange(ranks), ranks
        streams["pid"], streams["role"] = 1000 + np.arange(ranks) % host_ranks, Role.TRAINER
        streams["started_ns"] = streams["origin_ns"] = start_ns
        streams["job"], streams["attempt"], streams["host"], streams["state"] = (
            1,
            2,
            3,
            State.RUNNING,
        )
        self._texts = Strings()
        # By rank and place: the events that some rank has yet to send, and when each ends.
        self._events, self._ends = np.zeros((ranks, 0), rows.RAW_EVENT), np.zeros((ranks, 0), int)
        self._first = self._flow_ends = 0

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def events(self) -> int:
        return int(self._streams["events"].sum())

    def batches(self, hosts: range, ns: int, is_last: bool) -> Iterator[tuple[int, Batch]]:
        """What these hosts have at this time, which never goes back."""
        while self._job.now.min() <= ns:
            self._add_step()
        texts = self._texts.table()
        for host in hosts:
            yield host, self._batch(host, ns, is_last, texts)

    def _add_step(self) -> None:
        step, slots = self._job.steps, self._job.step()
        events, count = (
            np.zeros((len(self._streams), len(slots)), rows.RAW_EVENT),
            self._ends.shape[1],
        )
        ends = np.stack([slot.end for slot in slots], axis=1)
        events["index"], events["step"] = self._first + count + np.arange(len(slots)), step
        events["start"] = _ticks(np.stack([slot.start for slot in slots], axis=1))
        events["payload"] = _ticks(ends)
        done = int(self._streams["events"].min()) - self._first
        self._events, self._first = self._events[:, done:], self._first + done
        self._forget_texts()
        for name in ("name", "category", "args"):
            events[name] = [self._texts(getattr(slot, name)) for slot in slots]
        events["kind"], events["flags"] = [s.kind for s in slots], [s.flags for s in slots]
        for at, slot in enumerate(slots):
            if slot.kind in (Kind.FLOW_START, Kind.FLOW_END):
                events["key"][:, at], events["payload"][:, at] = (
                    events["args"][0, at],
                    self._flow_ends,
                )
                self._flow_ends += slot.kind == Kind.FLOW_END
            elif slot.kind == Kind.PROBE:
                events["payload"][:, at] = np.asarray(slot.value).view(np.uint64)
        joined = np.concatenate(
            [each.view(f"V{events.itemsize}") for each in (self._events, events)], 1
        )
        self._events, self._ends = joined.view(rows.RAW_EVENT), np.c_[self._ends[:, done:], ends]

    def _forget_texts(self) -> None:
        """Each step has arguments of its own."""
        old, self._texts = self._texts.table(), Strings()
        for name in ("name", "category", "args", "key"):
            self._events[name] = [self._texts(old[n]) for n in self._events[name][0].tolist()]

    def _batch(self, host: int, ns: int, is_last: bool, texts: list[str]) -> Batch:
        own = self._ranks[host]
        streams, waiting, died_at = self._streams[own], self._events[own], self._job.died_at[own]
        until = np.minimum(ns, died_at)[:, None]
        is_new = waiting["index"] >= streams["events"][:, None]
        has_ended = is_new & (self._ends[own] <= until)
        is_open = is_new & ~has_ended & (waiting["start"] <= _ticks(until))
        is_open &= (waiting["kind"] == Kind.SPAN) & (died_at > ns)[:, None] & (not is_last)
        streams["events"] += has_ended.sum(axis=1).astype(np.uint64)
        streams["step"] = np.where(is_open, waiting["step"], rows.NO_STEP).max(axis=1)
        streams["seen_ns"] = self._start_ns + until[:, 0]
        alive = State.FINISHED if is_last else State.RUNNING
        streams["state"] = np.where(died_at <= ns, State.DEAD, alive)

        chosen = has_ended | is_open
        events = waiting.view(f"V{waiting.itemsize}")[chosen].view(rows.RAW_EVENT)
        events["thread"], opened = np.nonzero(chosen)[0], is_open[chosen]
        events["kind"][opened], events["index"][opened], events["payload"][opened] = Kind.OPEN, 0, 0
        threads = np.zeros(len(streams), rows.THREAD)
        threads["stream"], threads["name"] = np.arange(len(streams)), 4
        threads["pid"] = threads["tid"] = streams["pid"]
        head = ["", *self._names, f"host-{host}", "MainThread"]
        for name in ("name", "category", "args", "key"):
            events[name] += np.uint32(len(head) - 1) * (events[name] > 0)
        anchor = {"tick": _FIRST_TICK, "rate_ns": 1, "rate_ticks": _TICKS_PER_NS}
        anchors = rows.one(rows.ANCHOR, anchor | {"wall_ns": self._start_ns})
        return Batch(head + texts[1:], streams.copy(), threads, Columns.of(events), anchors)


def _ticks(ns: Array) -> Array:
    return np.asarray(_FIRST_TICK + np.minimum(ns, NEVER) * _TICKS_PER_NS).astype(np.uint64)
