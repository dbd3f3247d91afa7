"""What a stream last said about itself: its heartbeat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ticktrace_schemas import collectives, rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventFlag, EventKind, StreamRole, StreamState

# The category and the names of the open spans that the shipper adds to a process's own.
OBSERVATION = "ticktrace"
STACK_SAMPLE = "stack sample"
PROCESS_END = "process end"
CAUGHT_SIGNAL = "caught signal"
_MAX_GROUP_CHARACTERS = 256


@dataclass(slots=True)
class OpenSpan:
    """A span that had begun, and not ended, when its stream reported."""

    name: str
    category: str
    args: str
    start_ns: int
    step: int
    tid: int
    thread: str
    flags: int


@dataclass(slots=True)
class StreamStatus:
    """One report of a stream: who it is, how far it has come, and which spans it has open.

    `avro/events.v2.avsc` describes the fields that have no comment here. Never change one. It is
    not frozen only because that would take most of the time of making it.
    """

    stream: str  # its id in hex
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
    failures: int = 0  # how many its torchrun had counted when it started this process
    open_spans: list[OpenSpan] = field(default_factory=list)
    logged_ns: int = 0  # when the log took this report, by the log's clock
    stored_ns: int = 0  # when the store last took a report of the stream, by the sink's clock
    missing: int = 0  # how many events the store lacked then

    @property
    def has_ended(self) -> bool:
        """Whether the process is no longer running, for whatever reason."""
        return self.state != "running"

    @property
    def has_died(self) -> bool:
        """Whether the process was killed, or has ended with an exception."""
        return self.state in ("dead", "failed")

    @property
    def received_ns(self) -> int:
        """When the last report came, by a clock that is not its host's. 0 if that is not known."""
        return self.logged_ns or self.stored_ns

    def as_stored(self, stored_ns: int, missing: int) -> "StreamStatus":
        """Returns a copy with these two fields, in a tenth of the time that `replace` takes."""
        copy = StreamStatus(*_field_values(self))
        copy.stored_ns = stored_ns
        copy.missing = missing
        return copy


_field_values = attrgetter(*(status_field.name for status_field in fields(StreamStatus)))
# The fields of StreamStatus that are columns of a batch's streams, in the order of its arguments.
_STREAM_COLUMNS = [
    status_field.name
    for status_field in fields(StreamStatus)
    if status_field.name in (rows.STREAM.names or ())
]
# For the columns that hold a code, the value that each code stands for.
_VALUES_BY_CODE: dict[str, Sequence[Any]] = {
    "role": [role.name.lower() for role in StreamRole],
    "state": [state.name.lower() for state in StreamState],
    "imported": [bool(byte) for byte in range(256)],
}


def merge_reports(known: dict[str, StreamStatus], reports: Iterable[StreamStatus]) -> None:
    """Updates `known` to each stream's latest report, whatever the order of arrival."""
    for new in reports:
        old = known.setdefault(new.stream, new)
        if old is new or (new.events > old.events and _needs_nothing_of(new, old)):
            known[new.stream] = new
            continue
        merged = max(old, new, key=_recency)
        if merged.started_ns > old.started_ns:  # A second import does not make a newer attempt.
            merged = replace(merged, started_ns=old.started_ns)
        last_stored = new if new.stored_ns > old.stored_ns else old
        if last_stored.stored_ns != merged.stored_ns:
            merged = merged.as_stored(last_stored.stored_ns, last_stored.missing)
        known[new.stream] = merged


def _needs_nothing_of(new: StreamStatus, old: StreamStatus) -> bool:
    """Returns whether a later report can simply replace the old one, as it usually can."""
    return new.started_ns == old.started_ns and not (old.has_ended or old.stored_ns)


def _recency(status: StreamStatus) -> tuple[bool, int, int, int]:
    # Of a report whose open spans did not fit one record, the larger part counts.
    return status.has_ended, status.events, status.seen_ns, len(status.open_spans)


def latest_reports(batches: Sequence[Batch], logged_ns: Sequence[int]) -> Iterator[StreamStatus]:
    """Yields the reports that matter in these batches, in order, and spares making the others.

    They are those that `merge_reports` could keep, each stream's first, and those that count newly
    dropped events. `logged_ns` has the log's time of each batch.
    """
    if not batches:
        return
    streams = rows.concat_rows([batch.streams for batch in batches])
    # As in `_recency`, but with the most significant key last. All ways of ending count the same.
    recency_keys = (
        streams["seen_ns"],
        streams["events"],
        streams["state"].clip(max=StreamState.FINISHED),
    )
    order = np.lexsort((*recency_keys, streams["id"]))
    last_of_stream = np.flatnonzero(np.r_[np.diff(streams["id"][order]) != 0, True])
    reports_per_stream = np.diff(last_of_stream, prepend=-1)
    newest_of_same_stream = order[np.repeat(last_of_stream, reports_per_stream)]

    is_kept = np.zeros(len(streams), bool)
    ties_with_newest = [key[order] == key[newest_of_same_stream] for key in recency_keys]
    is_kept[order] = np.all(ties_with_newest, axis=0)
    is_kept[_first_or_newly_dropping(streams, order)] = True

    batch_ends = np.cumsum([len(batch.streams) for batch in batches])
    masks = np.split(is_kept, batch_ends[:-1])
    for batch, mask, time_ns in zip(batches, masks, logged_ns, strict=True):
        if mask.any():
            yield from reports(batch, mask, time_ns)


def _first_or_newly_dropping(streams: Array, order: Array) -> Array:
    """Returns the rows that are a stream's first report, or count more drops than the last."""
    reported = order[streams["state"][order] != StreamState.UNREPORTED]
    ids = streams["id"][reported]
    dropped = streams["dropped"][reported]
    is_first = ids[1:] != ids[:-1]
    has_new_drops = dropped[1:] > dropped[:-1]
    return np.concatenate([reported[:1], reported[1:][is_first | has_new_drops]])


def reports(
    batch: Batch, chosen: Array | bool = True, logged_ns: int = 0
) -> Iterator[StreamStatus]:
    """Yields the reports in a converted batch. `chosen` is a mask over the rows of its streams."""
    stream_rows = np.flatnonzero((batch.streams["state"] != StreamState.UNREPORTED) & chosen)
    streams = batch.streams.take(stream_rows)

    def column(name: str) -> Iterable[Any]:
        values: list[int] = streams[name].tolist()
        if name in _VALUES_BY_CODE:
            return map(_VALUES_BY_CODE[name].__getitem__, values)
        if name in rows.REFERENCES["streams"]:
            return map(batch.strings.__getitem__, values)
        return values

    ids = map("{:016x}".format, column("id"))
    spans_by_row = _open_spans(batch, stream_rows)
    open_spans = (spans_by_row.get(row, []) for row in stream_rows.tolist())
    return map(StreamStatus, ids, *map(column, _STREAM_COLUMNS), open_spans, repeat(logged_ns))


def _open_spans(batch: Batch, stream_rows: Array) -> dict[int, list[OpenSpan]]:
    """Returns the open spans of these rows of the batch's streams, by row."""
    events = batch.events
    positions = np.flatnonzero(events["kind"] == EventKind.OPEN)
    threads = batch.threads.take(events["thread"][positions])
    is_wanted = np.isin(threads["stream"], stream_rows)
    positions = positions[is_wanted]
    threads = threads.compress(is_wanted)

    text = batch.strings.__getitem__
    spans = map(
        OpenSpan,
        map(text, events["name"][positions].tolist()),
        map(text, events["category"][positions].tolist()),
        _open_arguments(batch, positions),
        events["start_ns"][positions].tolist(),
        events["step"][positions].tolist(),
        threads["tid"].tolist(),
        map(text, threads["name"].tolist()),
        (events["flags"][positions] & ~np.uint8(EventFlag.SHORT_ARGS)).tolist(),
    )
    spans_by_row: dict[int, list[OpenSpan]] = {}
    for row, span in zip(threads["stream"].tolist(), spans, strict=True):
        spans_by_row.setdefault(row, []).append(span)
    return spans_by_row


def _open_arguments(batch: Batch, positions: Array) -> list[str]:
    """The arguments of these open spans. A large group's members are left out."""
    events = batch.events
    arguments = list(map(batch.strings.__getitem__, events["args"][positions].tolist()))
    short = np.flatnonzero(events["flags"][positions] & EventFlag.SHORT_ARGS)
    columns = (events[name][positions[short]].tolist() for name in ("group", "seq", "bytes"))
    for index, group_number, seq, size in zip(short.tolist(), *columns, strict=True):
        group = batch.strings[group_number]
        if len(group) > _MAX_GROUP_CHARACTERS:
            group = collectives.without_members(group)
        collective = collectives.Collective(group, seq, size)
        arguments[index] = collectives.whole_arguments(arguments[index], collective)
    return arguments
