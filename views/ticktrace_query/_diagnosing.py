"""Diagnoses a stored attempt, and gives each finding the id of the incident that is kept of it."""

import time
from dataclasses import replace
from typing import NamedTuple

from ticktrace_analysis import incidents
from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.model.arrays import INT64_MAX
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.stretches import Findings
from ticktrace_query import _reading, _step_window
from ticktrace_query._arguments import Progress, no_progress
from ticktrace_query._overview import Overview
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.incident import Incident, with_known_ids
from ticktrace_store.reader import Query

_Pair = tuple[RenderedFinding, Incident]


class Diagnosis(NamedTuple):
    """What a report is made from."""

    model: JobModel  # of the last stretch
    overview: Overview
    findings: list[RenderedFinding]  # worst first
    incidents: list[Incident]  # one for each finding
    warnings: list[str]


def diagnose_stored(
    stored: StoredJob,
    attempt: Attempt,
    asked: Query,
    last: int | None = None,
    progress: Progress = no_progress,
) -> Diagnosis:
    """Diagnoses the steps that `asked` selects, or the `last` of them."""
    return _reading.despite_damage(lambda: _diagnose(stored, attempt, asked, last, progress))


def _diagnose(
    stored: StoredJob, attempt: Attempt, asked: Query, last: int | None, progress: Progress
) -> Diagnosis:
    window = _step_window.choose(stored, attempt, asked, last)
    findings = Findings()
    overview = Overview()
    for model in _reading.stretches_of(stored, attempt, window, progress):
        if model.stretch is None:
            model = replace(model, failures=_reading.earlier_failures(stored, attempt))
        model = findings.add(model)
        overview.add(model)

    found = findings.worst_first()
    kept = stored.incidents_of(attempt)
    named = with_known_ids(incidents.to_incidents(attempt, found, time.time_ns()), kept)
    pairs = list(zip(found, named, strict=True))
    lacks_steps = any(spot.kind in ("truncated", "missing_files") for spot in model.view_limits)
    if lacks_steps and not window.is_narrowed:
        pairs = _with_unread_past(pairs, kept, model)
    found = [finding for finding, _ in pairs]
    return Diagnosis(model, overview, found, [incident for _, incident in pairs], window.warnings)


def _with_unread_past(found: list[_Pair], kept: list[Incident], model: JobModel) -> list[_Pair]:
    """Adds what the incidents say of the steps that have expired, or did not fit."""
    unread = {incident.id: incident for incident in kept}
    pairs = []
    for finding, incident in found:
        earlier = unread.pop(incident.id, incident)
        if (
            earlier.start_ns < incident.start_ns
            and finding.steps
            and earlier.first_step is not None
        ):
            steps = earlier.first_step, finding.steps[1]
            finding = replace(finding, steps=steps, since_ns=earlier.start_ns)
            incident = incident.after(earlier)
        pairs.append((finding, incident))
    first_read_ns = model.history.trend.starts_ns.min(initial=INT64_MAX)
    over = (each for each in unread.values() if (each.end_ns or INT64_MAX) <= first_read_ns)
    pairs += [(incidents.to_finding(incident), incident) for incident in over]
    return sorted(pairs, key=lambda pair: pair[0].sort_key)
