"""Reads an attempt from the store, in the form that the rules take."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ticktrace_analysis import restarts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import BlindSpot, Failure
from ticktrace_analysis.model import history
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.job import JobModel, trainers
from ticktrace_cli import console
from ticktrace_query import _source, _step_window
from ticktrace_query._step_window import Window
from ticktrace_store.reader import JobReader, Query

_STEPS_OF_A_FAILURE = 64  # enough to know its usual step


def read(reader: JobReader, attempt: Attempt, asked: Query, last: int | None) -> JobModel:
    """The steps that `asked` selects, or all; of those the `last`, or as many as fit."""
    window = _step_window.choose(reader, attempt, asked, last)
    job = _read(reader, attempt, window)
    _source.warn_of_damage(reader.inventory)
    limits = [*_unread(reader, attempt), *window.blind_spots]
    return replace(job, failures=_earlier_failures(reader, attempt), view_limits=limits)


def _read(reader: JobReader, attempt: Attempt, window: Window) -> JobModel:
    # A rank may have several imported files, each with steps of its own.
    stepping = {stream.stream for stream in attempt.trainers}
    by_rank = trainers(attempt.streams)
    streams = [stream for stream in attempt.streams if stream.role != "capture"]
    query = replace(window.query, streams=streams, columns=history.COLUMNS, with_stepless=True)
    past = History(window.max_steps, has_gaps=window.has_gaps)
    is_traced = not all(stream.imported for stream in streams)
    with console.progress("Reading") as progress:
        for rows, complete_below in reader.scan(query, progress, as_recorded=is_traced):
            past.add(rows, stepping)
            # Where step numbers begin again, those that are yet to come say little.
            if past.order.begins_again and is_traced and len(past.last_step) == len(by_rank):
                complete_below = max(complete_below, past.finished_below(past.last_step.values()))
            if complete_below < float("inf"):
                past.settle(complete_below)
    past.catch_up(by_rank.values() if window.reaches_end else ())
    past.settle(float("inf"))
    silence = {stream.stream: time.time() - stream.heard_ns / 1e9 for stream in streams}
    lost = {stream.stream: (stream.dropped, reader.missing(stream)) for stream in attempt.streams}
    is_excerpt = bool(window.blind_spots)
    return JobModel(attempt, past, silence if window.reaches_end else None, lost, is_excerpt)


def _unread(reader: JobReader, attempt: Attempt) -> Iterator[BlindSpot]:
    if attempt.state == "running":
        for cause in reader.tail_problems:
            yield BlindSpot("missing_events", f"The newest events were not read: {cause}")
    ids = {stream.stream for stream in attempt.streams}
    for is_expired, fate in ((False, "are missing or damaged"), (True, "have expired")):
        gaps = [gap for gap in reader.inventory.gaps() if gap.is_expired == is_expired]
        if gaps := [gap for gap in gaps if ids & gap.events.keys()]:
            events = sum(gap.events[stream] for gap in gaps for stream in ids & gap.events.keys())
            more = ", and others" if gaps[1:] or gaps[0].files > 1 else ""
            yield BlindSpot(
                "missing_files",
                f"{events:,} of its events were in files that {fate}: {gaps[0].first_path}{more}.",
            )
    if count := len(ids & reader.recovered.keys()):
        yield BlindSpot(
            "missing_files",
            f"The heartbeats of {count:,} of its processes are missing or damaged, so how those"
            " ended and what they dropped is not known.",
        )


def _earlier_failures(reader: JobReader, attempt: Attempt) -> list[Failure]:
    """Those of its launch, if it is the newest of that."""
    if attempt.is_first:
        return []
    launch = [each for each in attempts(reader.streams.values()) if each.launch == attempt.launch]
    if launch[-1].name != attempt.name:
        return []
    found = []
    for earlier, has_failed in restarts.suspects(launch, time.time_ns()):
        window = _step_window.choose(reader, earlier, Query([]), _STEPS_OF_A_FAILURE)
        job = _read(reader, earlier, window)
        found.append(restarts.failure(job, diagnose(job), has_failed))
    return [failure for failure in found if failure]
