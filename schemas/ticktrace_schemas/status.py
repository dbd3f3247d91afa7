"""What a stream last said about itself: its heartbeat."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Kind, Role, State

STACK_SAMPLE = "stack sample"  # an open span that the shipper adds to a quiet trainer's own


@dataclass(frozen=True, slots=True)
class OpenSpan:
    name: str
    category: str
    args: str
    start_ns: int
    step: int
    tid: int
    thread: str
    flags: int


@dataclass(frozen=True, slots=True)
class Status:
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
    open_spans: list[OpenSpan] = field(default_factory=list)
    stored_ns: int = 0  # when the store last took a report of it, by the sink's clock
    missing: int = 0  # events that the store lacked then

    @property
    def ended(self) -> bool:
        return self.state != "running"


def merge(known: dict[str, Status], reports: Iterable[Status]) -> None:
    """Keeps each stream's latest report, whatever the order of arrival."""
    for new in reports:
        old = known.get(new.stream, new)
        # A report that was split over records has its open spans in one of them.
        latest = max(old, new, key=lambda s: (s.ended, s.events, s.seen_ns, len(s.open_spans)))
        if latest.started_ns > old.started_ns:  # A second import does not make a newer attempt.
            latest = replace(latest, started_ns=old.started_ns)
        if (stored := max(old, new, key=lambda s: s.stored_ns)).stored_ns != latest.stored_ns:
            latest = replace(latest, stored_ns=stored.stored_ns, missing=stored.missing)
        known[new.stream] = latest


def reports(batch: Batch) -> Iterator[Status]:
    text, names = batch.strings, batch.streams.dtype.names or ()
    open_spans = _open_spans(batch)
    for number, values in enumerate(batch.streams.tolist()):
        row = dict(zip(names, values, strict=True))
        if row["state"] != State.UNREPORTED:
            yield Status(
                stream=f"{row['id']:016x}",
                job=text[row["job"]],
                attempt=text[row["attempt"]],
                rank=row["rank"],
                world_size=row["world_size"],
                host=text[row["host"]],
                pod=text[row["pod"]],
                pid=row["pid"],
                role=Role(row["role"]).name.lower(),
                state=State(row["state"]).name.lower(),
                imported=bool(row["imported"]),
                started_ns=row["started_ns"],
                seen_ns=row["seen_ns"],
                events=row["events"],
                dropped=row["dropped"],
                hidden=row["hidden"],
                step=row["step"],
                open_spans=open_spans.get(number, []),
            )


def _open_spans(batch: Batch) -> dict[int, list[OpenSpan]]:
    text, found = batch.strings, dict[int, list[OpenSpan]]()
    spans = batch.events.take(np.flatnonzero(batch.events["kind"] == Kind.OPEN))
    threads = batch.threads.take(spans["thread"])[["stream", "tid", "name"]].tolist()
    names = "name", "category", "args", "start_ns", "step", "flags"
    fields = zip(*(spans[name].tolist() for name in names), strict=True)
    for (stream, tid, thread), (name, category, args, start, step, flags) in zip(
        threads, fields, strict=True
    ):
        found.setdefault(stream, []).append(
            OpenSpan(text[name], text[category], text[args], start, step, tid, text[thread], flags)
        )
    return found
