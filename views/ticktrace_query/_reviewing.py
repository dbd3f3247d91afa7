"""Diagnoses a long attempt now and then while it runs, so that a report need not read it all."""

from dataclasses import replace
from functools import partial

from ticktrace_analysis.incidents import first_stream
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query import _step_window
from ticktrace_query._arguments import Progress
from ticktrace_query._diagnosing import find_incidents, stored_until_ns
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.incident import Incident
from ticktrace_store import catalogue, incidents
from ticktrace_store.incidents import JobIncidents, Review

_MIN_INTERVAL_NS = 6 * 3600 * 10**9


def review_if_due(stored: StoredJob, attempt: Attempt, progress: Progress) -> None:
    """A review is due when the last one is halfway to the start of what a report reads."""
    started_ns = min(each.started_ns for each in attempt.processes)
    age_ns = stored_until_ns(attempt) - started_ns
    last = stored.incidents.reviews.get(first_stream(attempt))
    unreviewed_ns = stored_until_ns(attempt) - last.until_ns if last else age_ns
    if unreviewed_ns < _MIN_INTERVAL_NS or not _step_window.is_long(stored, attempt):
        return
    if stored.steps.row_count * unreviewed_ns < age_ns * _step_window.RECENT_ROWS / 2:
        return
    found, review = find_incidents(stored, attempt, False, progress)
    # The others, such as lost events, are found by a report of any steps.
    found = [each for each in found if each.first_step is not None and each.kind != "data_loss"]
    incidents.update(stored.files, stored.name, partial(_with_review, attempt, found, review))
    catalogue.mark_changed(stored.files, stored.name)


def _with_review(
    attempt: Attempt, found: list[Incident], review: Review, kept: JobIncidents
) -> JobIncidents:
    """Adds the faults that are not known, and ends those that are over.

    Otherwise the kept incident stays, since a live sink's look is later than the store's.
    """
    stream = first_stream(attempt)
    if stream in kept.reviews and kept.reviews[stream].until_ns >= review.until_ns:
        return kept
    by_id = {incident.id: incident for incident in kept.incidents}
    streams = {each.stream for each in attempt.streams}
    for incident in found:
        of_attempt = (each for each in kept.incidents if each.stream in streams)
        known = next(filter(incident.is_same_fault, of_attempt), None)
        if not known:
            by_id[incident.id] = incident
        elif known.end_ns is None and incident.end_ns is not None:
            by_id[known.id] = incident.after(known)
    return replace(kept, incidents=list(by_id.values()), reviews=kept.reviews | {stream: review})
