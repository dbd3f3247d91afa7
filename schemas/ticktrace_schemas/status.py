"""What a stream last said about itself: its heartbeat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from typing import Any

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, Kind, Role, State

STACK_SAMPLE = "stack sample"  # an open span that the shipper adds to a quiet trainer's own


@dataclass(slots=True)
class OpenSpan:
    name: str
    category: str
    args: str
    start_ns: int
    step: int
    tid: int
    thread: str
    flags: int


@dataclass(slots=True)
class Status:
    """Never changed, though not frozen: that would take most of the time to make one."""

    stream: str
    job: str
    attempt: str
    rank: int
    world_size: int
    host: str
    pod: str
    pid: int
    role: str
    state: str
    imported: bool
    started_ns: int
    seen_ns: int
    events: int
    dropped: int
    hidden: int
    step: int
    launch: str = ""  # the scheduler's job, or the attempt that the user has named
    run: str = ""  # the id of the `ticktrace run` that started it
    scheduler_step: str = ""
    rendezvous: str = ""  # MASTER_ADDR:MASTER_PORT
    parent_pid: int = 0
    failures: int = 0  # that its torchrun had counted when it started it
    open_spans: list[OpenSpan] = field(default_factory=list)
    logged_ns: int = 0  # when the log took this report, by the log's clock
    stored_ns: int = 0  # when the store last took a report of it, by the sink's clock
    missing: int = 0  # events that the store lacked then

    @property
    def ended(self) -> bool:
        return self.state != "running"

    @property
    def has_died(self) -> bool:
        """It was killed, or has ended with an exception."""
        return self.state in ("dead", "failed")

    @property
    def heard_ns(self) -> int:
        """When its last report came, by a clock that is not its host's. 0 if that is not known."""
        return self.logged_ns or self.stored_ns


# The fields that are columns of a batch's streams, in order; and those that are not numbers.
_COLUMNS = [each.name for each in fields(Status) if each.name in (rows.STREAM.names or ())]
_TEXTS = rows.REFERENCES["streams"]
_WORDS: dict[str, Sequence[Any]] = {
    "role": [role.name.lower() for role in Role],
    "state": [state.name.lower() for state in State],
    "imported": [False] + [True] * 255,
}


def merge(known: dict[str, Status], reports: Iterable[Status]) -> None:
    """Keeps each stream's latest report, whatever the order of arrival."""
    for new in reports:
        old = known.setdefault(new.stream, new)
        if old is new or (new.events > old.events and _is_just_later(new, old)):
            known[new.stream] = new
            continue
        # A report that was split over records has its open spans in one of them.
        latest = max(old, new, key=lambda s: (s.ended, s.events, s.seen_ns, len(s.open_spans)))
        if latest.started_ns > old.started_ns:  # A second import does not make a newer attempt.
            latest = replace(latest, started_ns=old.started_ns)
        if (stored := max(old, new, key=lambda s: s.stored_ns)).stored_ns != latest.stored_ns:
            latest = replace(latest, stored_ns=stored.stored_ns, missing=stored.missing)
        known[new.stream] = latest


def _is_just_later(new: Status, old: Status) -> bool:
    """The usual case, which needs nothing of the old one."""
    return new.started_ns == old.started_ns and not (old.ended or old.stored_ns)


def latest(batches: Sequence[Batch], logged_ns: Sequence[int]) -> Iterator[Status]:
    """The reports that `merge` could keep, and each stream's first and those with new losses.

    They are in the order of the batches. `logged_ns` has the time of each batch.
    """
    if not batches:
        return
    streams = rows.join([batch.streams for batch in batches])
    keys = streams["seen_ns"], streams["events"], streams["state"].clip(max=State.FINISHED)
    order = np.lexsort((*keys, streams["id"]))
    lasts = np.flatnonzero(np.r_[np.diff(streams["id"][order]) != 0, True])
    best = order[np.repeat(lasts, np.diff(lasts, prepend=-1))]
    is_kept = np.zeros(len(streams), bool)
    is_kept[order] = np.all([key[order] == key[best] for key in keys], axis=0)
    is_kept[_first_or_dropping(streams, order)] = True
    parts = np.split(is_kept, np.cumsum([len(batch.streams) for batch in batches])[:-1])
    for batch, chosen, time_ns in zip(batches, parts, logged_ns, strict=True):
        if chosen.any():
            yield from reports(batch, chosen, time_ns)


def _first_or_dropping(streams: Array, order: Array) -> Array:
    order = order[streams["state"][order] != State.UNREPORTED]
    ids = streams["id"][order]
    dropped = streams["dropped"][order]
    changes = order[1:][(ids[1:] != ids[:-1]) | (dropped[1:] > dropped[:-1])]
    return np.concatenate([order[:1], changes])


def reports(batch: Batch, chosen: Array | bool = True, logged_ns: int = 0) -> Iterator[Status]:
    at = np.flatnonzero((batch.streams["state"] != State.UNREPORTED) & chosen)
    streams, open_spans = batch.streams.take(at), _open_spans(batch, at)

    def column(name: str) -> Iterable[Any]:
        values, texts = streams[name].tolist(), _WORDS.get(name, batch.strings)
        return map(texts.__getitem__, values) if name in (*_WORDS, *_TEXTS) else values

    ids, spans = map("{:016x}".format, column("id")), (open_spans.get(n, []) for n in at.tolist())
    return map(Status, ids, *map(column, _COLUMNS), spans, repeat(logged_ns))


def _open_spans(batch: Batch, streams: Array) -> dict[int, list[OpenSpan]]:
    text, found = batch.strings.__getitem__, dict[int, list[OpenSpan]]()
    at = np.flatnonzero(batch.events["kind"] == Kind.OPEN)
    threads = batch.threads.take(batch.events["thread"][at])
    is_wanted = np.isin(threads["stream"], streams)
    at, threads = at[is_wanted], threads.compress(is_wanted)
    name, category, args, start_ns, step, flags = (
        batch.events[column][at].tolist()
        for column in ("name", "category", "args", "start_ns", "step", "flags")
    )
    texts = (map(text, column) for column in (name, category, args))
    where = threads["tid"].tolist(), map(text, threads["name"].tolist())
    spans = map(OpenSpan, *texts, start_ns, step, *where, flags)
    for stream, span in zip(threads["stream"].tolist(), spans, strict=True):
        found.setdefault(stream, []).append(span)
    return found
