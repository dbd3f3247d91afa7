"""Reads an attempt from the store, in the form that the rules take."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from ticktrace_analysis import restarts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import BlindSpot, Failure
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import COLUMNS, History
from ticktrace_analysis.model.job import JobModel
from ticktrace_query import _step_window
from ticktrace_query._arguments import Progress, no_progress
from ticktrace_query._step_window import Window
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.reader import Query

_STEPS_OF_A_FAILURE = 64  # enough to know its usual step


def read_model(
    stored: StoredJob,
    attempt: Attempt,
    asked: Query,
    last: int | None = None,
    progress: Progress = no_progress,
) -> tuple[JobModel, list[str]]:
    """A model of the steps that `asked` selects, or of the `last` of them; and warnings."""
    window = _step_window.choose(stored.reader, attempt, asked, last)
    model = _read_window(stored, attempt, window, progress)
    limits = [*_unread_events(stored, attempt), *window.blind_spots]
    failures = _earlier_failures(stored, attempt)
    return replace(model, failures=failures, view_limits=limits), window.warnings


def feed(
    history: History,
    stored: StoredJob,
    attempt: Attempt,
    query: Query,
    reaches_end: bool,
    progress: Progress = no_progress,
) -> None:
    """Gives a history the attempt's events that a query selects, and settles all their steps."""
    # A rank may have several imported files, each with steps of its own.
    trainer_ids = {stream.stream for stream in attempt.trainers}
    trainers = attempt.trainers_by_rank()
    streams = [stream for stream in attempt.streams if stream.role != "capture"]
    is_traced = not all(stream.imported for stream in streams)
    query = replace(query, streams=streams, columns=COLUMNS, with_stepless=True)
    for rows, complete_below in stored.reader.scan(query, progress, as_recorded=is_traced):
        history.add(rows, trainer_ids)
        # Where step numbers begin again, those that are yet to come say little.
        if history.order.begins_again and is_traced and len(history.last_step) == len(trainers):
            complete_below = max(complete_below, history.finished_below(history.last_step.values()))
        if complete_below < math.inf:
            history.settle(complete_below)
    history.catch_up(trainers.values() if reaches_end else ())
    history.settle(math.inf)


def expiry_warnings(stored: StoredJob, streams: list[StreamStatus]) -> list[str]:
    """A warning if retention has removed events of these streams."""
    expired = _gone_files(stored, {stream.stream for stream in streams}, is_expired=True)
    return [expired] if expired else []


def _read_window(
    stored: StoredJob, attempt: Attempt, window: Window, progress: Progress = no_progress
) -> JobModel:
    history = History(window.max_steps, has_gaps=window.has_gaps)
    feed(history, stored, attempt, window.query, window.reaches_end, progress)
    now = time.time()
    silence_seconds = {stream.stream: now - stream.received_ns / 1e9 for stream in attempt.streams}
    return JobModel(
        attempt,
        history,
        silence_seconds if window.reaches_end else None,
        lost_events={
            s.stream: (s.dropped, stored.reader.count_missing(s)) for s in attempt.streams
        },
        is_excerpt=bool(window.blind_spots),
    )


def _unread_events(stored: StoredJob, attempt: Attempt) -> Iterator[BlindSpot]:
    if attempt.state == "running":
        for problem in stored.tail.problems:
            yield BlindSpot("missing_events", f"The newest events were not read: {problem}")
    streams = {stream.stream for stream in attempt.streams}
    for is_expired in (False, True):
        summary = _gone_files(stored, streams, is_expired)
        if summary:
            yield BlindSpot("missing_files", summary)
    recovered = streams & stored.reader.recovered_streams.keys()
    if recovered:
        yield BlindSpot(
            "missing_files",
            f"The heartbeats of {len(recovered):,} of its processes are missing or damaged, so how"
            " those ended and what they dropped is not known.",
        )


def _gone_files(stored: StoredJob, streams: set[str], is_expired: bool) -> str | None:
    """A sentence about the files with these streams' events that have expired, or are lost."""
    gaps = [
        gap
        for gap in stored.reader.inventory.gaps()
        if gap.is_expired == is_expired and streams & gap.events.keys()
    ]
    if not gaps:
        return None
    events = sum(gap.events[stream] for gap in gaps for stream in streams & gap.events.keys())
    fate = "have expired" if is_expired else "are missing or damaged"
    others = ", and others" if len(gaps) > 1 or gaps[0].file_count > 1 else ""
    return f"{events:,} of its events were in files that {fate}: {gaps[0].first_path}{others}."


def _earlier_failures(stored: StoredJob, attempt: Attempt) -> list[Failure]:
    """The failures of the attempt's launch, if it is the newest of that."""
    if attempt.is_first:
        return []
    launch = [each for each in stored.attempts if each.launch == attempt.launch]
    if launch[-1] is not attempt:
        return []
    failures = []
    for earlier, has_failed in restarts.suspects(launch, time.time_ns()):
        window = _step_window.choose(stored.reader, earlier, Query([]), _STEPS_OF_A_FAILURE)
        model = _read_window(stored, earlier, window)
        failure = restarts.failure(model, diagnose(model), has_failed)
        if failure:
            failures.append(failure)
    return failures
