"""Which of an attempt's steps a report reads, and what it has to say about the rest.

A few ranks' steps stand for the job's, so that no more of the store is read than is needed.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ticktrace._shared import selectors
from ticktrace_analysis.findings import BlindSpot
from ticktrace_analysis.incidents import first_stream
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query import _summaries
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.rows import Array, concat_rows, layout, positions_by_key
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.reader import Query

MAX_ROWS = 30_000_000  # that one report reads. The incidents that are kept tell of those before.
# Of an attempt with more than twice as many, a report reads only so many, once it is reviewed.
RECENT_ROWS = 4_000_000
_MIN_STEPS = 64
_NO_END = 1 << 62
_SAMPLED_RANKS = 4
_FIRST_LOOK_BACK_NS = 2 * 10**9
_NOW_TOLERANCE_NS = 30 * 10**9
_STEP = layout(i8="rank step start end")
_ReadSteps = Callable[[Query], Array]
_EVERYTHING = Query([])


@dataclass(frozen=True)
class Window:
    """The part of an attempt that is read. It has blind spots unless it is the whole."""

    query: Query  # without its streams
    reaches_end: bool = True
    has_gaps: bool = False
    is_narrowed: bool = False  # The user has chosen its steps.
    max_steps: int | None = None  # Its query may select a step or two more.
    blind_spots: list[BlindSpot] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose(stored: StoredJob, attempt: Attempt, asked: Query, last: int | None) -> Window:
    """The window of the steps that `asked` selects: the `last` of them, or as many as fit."""
    max_steps = min(last or _NO_END, max(MAX_ROWS // attempt.ranks, _MIN_STEPS))
    read = partial(_steps, stored, attempt)
    sampled = _last_heard(attempt)
    asked = _without_redundant_bounds(asked, attempt)
    if asked == _EVERYTHING:
        if not last and _fits(stored, attempt, MAX_ROWS):
            return Window(asked)
        steps = _newest_steps(read, sampled, max_steps + 1)
        if len(steps) <= max_steps:
            return Window(asked)
    else:
        steps = read(replace(asked, streams=sampled))
        if not len(steps) and not asked.steps:
            warning = "no step has finished in this time, so this is the whole attempt"
            return replace(choose(stored, attempt, _EVERYTHING, last), warnings=[warning])

    is_cut = len(steps) > max_steps
    steps = steps[-max_steps:]
    reaches_end = _reaches_end(read, sampled, asked)
    query = Query([], asked.steps)
    if len(steps) and (is_cut or asked != query):
        query = _query_for(read, sampled, asked, steps, reaches_end)
    spots = [] if asked == _EVERYTHING else [_narrowed(asked, steps)]
    if is_cut:
        spots.append(_cut(steps, by_user=max_steps == last))
    is_narrowed = any(spot.kind == "narrowed" for spot in spots)
    return Window(
        query, reaches_end, bool(asked.steps), is_narrowed, max_steps if is_cut else None, spots
    )


def choose_recent(stored: StoredJob, attempt: Attempt) -> Window | None:
    """The last steps of a long attempt, if the kept incidents stand for those before."""
    review = stored.incidents.reviews.get(first_stream(attempt))
    if review is None or not is_long(stored, attempt):
        return None
    count = max(RECENT_ROWS // attempt.ranks, _MIN_STEPS)
    read = partial(_steps, stored, attempt)
    sampled = _last_heard(attempt)
    steps = _newest_steps(read, sampled, count + 1)
    if len(steps) <= count:
        return None
    steps = steps[-count:]
    # A change of pace shows only beside the steps before it, so the two have to overlap.
    if review.until_ns < steps["start"][count // 4]:
        return None
    spot = _cut(steps, by_user=False)
    if review.is_whole:
        spot = BlindSpot(
            "truncated",
            f"The means and the heat map are of the last {count:,} steps, from step"
            f" {steps['step'][0]} on. All steps before them have been diagnosed earlier, and their"
            " findings are the incidents that were kept. Choose those steps with `--steps`.",
        )
    query = _query_for(read, sampled, _EVERYTHING, steps, reaches_end=True)
    return Window(query, max_steps=count, blind_spots=[spot])


def is_long(stored: StoredJob, attempt: Attempt) -> bool:
    """Whether reading all its steps would keep a user waiting."""
    return not attempt.is_imported and not _fits(stored, attempt, 2 * RECENT_ROWS)


def _fits(stored: StoredJob, attempt: Attempt, max_rows: int) -> bool:
    """A quick test, by the job's stored rows and by the events that may be steps without a row."""
    covered = stored.steps.covered
    unsummed = sum(max(each.events - covered.count(each.stream), 0) for each in attempt.trainers)
    return min(attempt.events, stored.steps.row_count + unsummed) <= max_rows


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


def _reaches_end(read: _ReadSteps, sampled: list[StreamStatus], asked: Query) -> bool:
    """Whether `asked` has the step after the newest finished one, where a job hangs or dies."""
    if not asked.steps and asked.until_ns == _EVERYTHING.until_ns:
        return True
    newest = _newest_steps(read, sampled, 1)
    if not len(newest):
        return True
    has_next = selectors.selects(asked.steps, int(newest["step"][-1]) + 1)
    return bool(has_next and newest["start"][-1] <= asked.until_ns)


def _query_for(
    read: _ReadSteps, sampled: list[StreamStatus], asked: Query, steps: Array, reaches_end: bool
) -> Query:
    """Selects these steps by number, which needs no clock; and by time, if numbers repeat."""
    low = int(steps["step"].min())
    high = _NO_END if reaches_end else int(steps["step"].max())
    ranges = [(max(first, low), min(last, high)) for first, last in asked.steps or [(low, high)]]
    query = Query([], [(first, last) for first, last in ranges if first <= last])
    same_numbers = read(replace(query, streams=sampled))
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
    return BlindSpot(
        "truncated",
        f"{summary} No more fit, so the findings of earlier steps are the incidents that were kept"
        " while the job ran. Choose those steps with `--steps`.",
    )


def _last_heard(attempt: Attempt) -> list[StreamStatus]:
    """The trainers of the few ranks that have the newest heartbeats."""
    by_time = sorted(attempt.trainers, key=lambda stream: stream.seen_ns)
    ranks = {stream.rank for stream in by_time[-_SAMPLED_RANKS:]}
    return [stream for stream in attempt.trainers if stream.rank in ranks]


def _newest_steps(read: _ReadSteps, streams: list[StreamStatus], count: int) -> Array:
    """At least the newest so many steps, or all. It reads ever further back until it has them."""
    received_ns = min((stream.seen_ns for stream in streams), default=0)
    started_ns = min((stream.started_ns for stream in streams), default=0)
    look_back_ns = _FIRST_LOOK_BACK_NS
    while received_ns - look_back_ns > started_ns:
        steps = read(Query(streams, since_ns=received_ns - look_back_ns))
        if len(steps) >= count:
            return steps
        # Far enough at the pace so far, with some to spare.
        growth = max(1.25 * count / len(steps), 2) if len(steps) else 30
        look_back_ns = int(look_back_ns * growth)
    return read(Query(streams))


def _steps(stored: StoredJob, attempt: Attempt, query: Query) -> Array:
    """The finished steps, in order, of the rank that has the most in this selection."""
    pieces = [np.zeros(0, _STEP)]
    for portion in _summaries.read(stored, attempt, query):
        rows = portion.steps.rows
        piece = np.zeros(len(rows), _STEP)
        piece["rank"] = rows["rank"]
        piece["step"] = rows["step"]
        piece["start"] = rows["start_ns"]
        piece["end"] = rows["start_ns"] + rows["span_ns"]
        pieces.append(piece)
    steps = concat_rows(pieces)
    by_rank = positions_by_key(steps["rank"]).values()
    of_one_rank = steps.take(max(by_rank, key=len, default=np.zeros(0, int)))
    return of_one_rank.take(np.argsort(of_one_rank["start"], kind="stable"))
