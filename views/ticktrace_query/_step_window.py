"""Which of an attempt's steps a report reads, and what it has to say about the rest.

A few ranks' steps stand for the job's, so that no more of the store is read than is needed.
"""

import time
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from ticktrace._shared import selectors
from ticktrace_analysis.findings import BlindSpot
from ticktrace_analysis.model import history, spans
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import Part
from ticktrace_schemas.rows import Array, concat_rows, positions_by_key
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.reader import JobReader, Query

MAX_STEPS = 50_000
_NO_END = 1 << 62
_SAMPLED_RANKS = 4
_FIRST_LOOK_BACK_NS = 2 * 10**9
_NOW_TOLERANCE_NS = 30 * 10**9
_COLUMNS = [*spans.COLUMNS, "kind", "unfinished"]
_EVERYTHING = Query([])


@dataclass(frozen=True)
class Window:
    """The part of an attempt that is read. It has blind spots unless it is the whole."""

    query: Query  # without its streams
    max_steps: int
    reaches_end: bool = True
    has_gaps: bool = False
    blind_spots: list[BlindSpot] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose(reader: JobReader, attempt: Attempt, asked: Query, last: int | None) -> Window:
    """The window of the steps that `asked` selects: the `last` of them, or as many as fit."""
    max_steps = history.steps_that_fit(attempt.ranks, min(last or MAX_STEPS, MAX_STEPS))
    sampled = _last_heard(attempt)
    asked = _without_redundant_bounds(asked, attempt)
    if asked == _EVERYTHING:
        is_short = all(stream.events <= max_steps for stream in sampled) and not last
        steps = (
            np.zeros(0, spans.SPAN) if is_short else _newest_steps(reader, sampled, max_steps + 1)
        )
        if len(steps) <= max_steps:
            return Window(asked, max_steps)
    else:
        steps = _steps(reader, replace(asked, streams=sampled))
        if not len(steps) and not asked.steps:
            warning = "no step has finished in this time, so this is the whole attempt"
            return replace(choose(reader, attempt, _EVERYTHING, last), warnings=[warning])

    is_cut = len(steps) > max_steps
    steps = steps[-max_steps:]
    reaches_end = _reaches_end(reader, sampled, asked)
    query = Query([], asked.steps)
    if len(steps) and (is_cut or asked != query):
        query = _query_for(reader, sampled, asked, steps, reaches_end)
    spots = [] if asked == _EVERYTHING else [_narrowed(asked, steps)]
    if is_cut:
        spots.append(_cut(steps, by_user=max_steps == last))
    return Window(query, max_steps, reaches_end, has_gaps=bool(asked.steps), blind_spots=spots)


def _without_redundant_bounds(asked: Query, attempt: Attempt) -> Query:
    """Drops a bound of time that lies before a traced attempt's start, or after its end."""
    if any(stream.imported for stream in attempt.streams):
        return asked
    if asked.since_ns <= min(stream.started_ns for stream in attempt.streams):
        asked = replace(asked, since_ns=_EVERYTHING.since_ns)
    # A running job has gone on since the link to it was made.
    is_now = attempt.state == "running" and asked.until_ns >= time.time_ns() - _NOW_TOLERANCE_NS
    if is_now or asked.until_ns >= max(stream.seen_ns for stream in attempt.streams):
        asked = replace(asked, until_ns=_EVERYTHING.until_ns)
    return asked


def _reaches_end(reader: JobReader, sampled: list[StreamStatus], asked: Query) -> bool:
    """Whether `asked` has the step after the newest finished one, where a job hangs or dies."""
    if not asked.steps and asked.until_ns == _EVERYTHING.until_ns:
        return True
    newest = _newest_steps(reader, sampled, 1)
    if not len(newest):
        return True
    has_next = selectors.selects(asked.steps, int(newest["step"][-1]) + 1)
    return bool(has_next and newest["start"][-1] <= asked.until_ns)


def _query_for(
    reader: JobReader, sampled: list[StreamStatus], asked: Query, steps: Array, reaches_end: bool
) -> Query:
    """Selects these steps by number, which needs no clock; and by time, if numbers repeat."""
    low = int(steps["step"].min())
    high = _NO_END if reaches_end else int(steps["step"].max())
    ranges = [(max(first, low), min(last, high)) for first, last in asked.steps or [(low, high)]]
    query = Query([], [(first, last) for first, last in ranges if first <= last])
    same_numbers = _steps(reader, replace(query, streams=sampled))
    is_before = same_numbers["end"] < steps["start"][0]
    is_after = same_numbers["start"] > steps["end"][-1]
    if is_before.any():
        query = replace(query, since_ns=int(steps["start"][0]) + 1)
    if is_after.any() and not reaches_end:
        query = replace(query, until_ns=int(steps["end"][-1]) - 1)
    return query


def _narrowed(asked: Query, steps: Array) -> BlindSpot:
    if asked == Query([], asked.steps) or not len(steps):
        which = f"steps {selectors.format_ranges(asked.steps)}"
    else:
        which = f"steps {steps['step'][0]}-{steps['step'][-1]}, of the chosen time,"
    return BlindSpot(
        "narrowed", f"Only {which} were read. A fault may lie outside them, or have begun before."
    )


def _cut(steps: Array, by_user: bool) -> BlindSpot:
    summary = (
        f"Only the last {len(steps):,} steps were read, from step {steps['step'][0]} on."
        " A fault may lie before them, or have begun there."
    )
    if by_user:
        return BlindSpot("narrowed", summary)
    return BlindSpot("truncated", f"{summary} No more fit; choose earlier ones with `--steps`.")


def _last_heard(attempt: Attempt) -> list[StreamStatus]:
    """The trainers of the few ranks that have the newest heartbeats."""
    by_time = sorted(attempt.trainers, key=lambda stream: stream.seen_ns)
    ranks = {stream.rank for stream in by_time[-_SAMPLED_RANKS:]}
    return [stream for stream in attempt.trainers if stream.rank in ranks]


def _newest_steps(reader: JobReader, streams: list[StreamStatus], count: int) -> Array:
    """At least the newest so many steps, or all. It reads ever further back until it has them."""
    received_ns = min((stream.seen_ns for stream in streams), default=0)
    started_ns = min((stream.started_ns for stream in streams), default=0)
    look_back_ns = _FIRST_LOOK_BACK_NS
    while received_ns - look_back_ns > started_ns:
        steps = _steps(reader, Query(streams, since_ns=received_ns - look_back_ns))
        if len(steps) >= count:
            return steps
        # Far enough at the pace so far, with some to spare.
        growth = max(1.25 * count / len(steps), 2) if len(steps) else 30
        look_back_ns = int(look_back_ns * growth)
    return _steps(reader, Query(streams))


def _steps(reader: JobReader, query: Query) -> Array:
    """The finished step spans, in order, of the rank that has the most in this selection."""
    pieces = [np.zeros(0, spans.SPAN)]
    is_finished = (pc.field("kind") == "span") & ~pc.field("unfinished")
    for rows, _ in reader.scan(replace(query, columns=_COLUMNS)):
        finished = rows.filter(is_finished)
        if len(finished):
            every = spans.read(finished, CommunicationGroups())
            pieces.append(every.compress((every["part"] == Part.STEP) & (every["step"] >= 0)))
    steps = concat_rows(pieces)
    by_rank = positions_by_key(steps["rank"]).values()
    of_one_rank = steps.take(max(by_rank, key=len, default=np.zeros(0, int)))
    return of_one_rank.take(np.argsort(of_one_rank["start"], kind="stable"))
