"""The list of jobs, from their heartbeats."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from ticktrace_analysis.incidents import first_stream
from ticktrace_analysis.model.arrays import INT64_MAX
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_query._concluding import MAX_SILENCE_NS
from ticktrace_query._stored_job import damage_warnings
from ticktrace_query._tables import with_warnings
from ticktrace_query._tail import Tail
from ticktrace_schemas import status
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import StreamStatus
from ticktrace_settings.settings import DOCTOR_JOB, Settings
from ticktrace_store import heartbeats, incidents
from ticktrace_store.files import StoreFiles
from ticktrace_store.incidents import JobIncidents
from ticktrace_store.inventory import Inventory, job_folders

_COUNTS = ("ranks", "events", "dropped", "missing")
_WORST = pa.struct(
    [(name, pa.string()) for name in ("id", "kind", "cause", "severity", "summary")]
    + [("ranks", pa.list_(pa.int32()))]
)
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("job", "attempt", "state")]
    + [(name, pa.timestamp("us", "UTC")) for name in ("started", "last_seen")]
    + [(name, pa.int64()) for name in _COUNTS]
    + [("incidents", pa.int64()), ("worst", _WORST)]
)


def list_jobs(settings: Settings, all_attempts: bool) -> pa.Table:
    """Oldest first: each job's latest attempt and those that run, or all attempts."""
    streams, warnings = _all_streams(settings)
    by_job = defaultdict(list)
    for stream in streams:
        if all_attempts or stream.job != DOCTOR_JOB:
            by_job[stream.job].append(stream)
    listed = []
    for of_job in by_job.values():
        *earlier, latest = attempts(of_job)
        listed += [attempt for attempt in earlier if all_attempts or _is_running(attempt)]
        listed.append(latest)
    listed.sort(key=lambda attempt: attempt.started_ns)
    files = settings.open_store()
    kept = {job: _incidents(files, job, warnings) for job in by_job}
    rows = [_row(attempt) | _worst(attempt, kept[attempt.job]) for attempt in listed]
    return with_warnings(pa.Table.from_pylist(rows, _SCHEMA), warnings)


def stored_streams(settings: Settings) -> Iterator[StreamStatus]:
    """The streams of all jobs whose stored heartbeats can be read."""
    files = settings.open_store()
    for job in job_folders(files):
        with suppress(BadInput, RetryLater):
            yield from heartbeats.load(files, job).values()


def _row(attempt: Attempt) -> dict[str, object]:
    return {
        "job": attempt.job,
        "attempt": attempt.name,
        "state": attempt.state,
        "started": attempt.started_ns // 1000,
        "last_seen": attempt.seen_ns // 1000,
    } | {name: min(getattr(attempt, name), INT64_MAX) for name in _COUNTS}


def _incidents(files: StoreFiles, job: str, warnings: list[str]) -> JobIncidents:
    try:
        return incidents.load(files, job, lambda damage: warnings.append(f"{damage}; remove it"))
    except (BadInput, RetryLater) as error:
        warnings.append(f"a job's incidents are left out: {error}")
        return JobIncidents()


def _worst(attempt: Attempt, kept: JobIncidents) -> dict[str, object]:
    """The columns `incidents` and `worst`. Until there is one or a conclusion, they are null."""
    streams = {stream.stream for stream in attempt.streams} if kept.incidents else set()
    of_attempt = [incident for incident in kept.incidents if incident.stream in streams]
    if not of_attempt:
        return {"incidents": 0 if first_stream(attempt) in kept.concluded else None}
    worst = min(of_attempt, key=lambda incident: incident.sort_key)
    return {
        "incidents": len(of_attempt),
        "worst": {name: getattr(worst, name) for name in _WORST.names},
    }


def _is_running(attempt: Attempt) -> bool:
    return attempt.state == "running" and time.time_ns() - attempt.received_ns < MAX_SILENCE_NS


def _all_streams(settings: Settings) -> tuple[list[StreamStatus], list[str]]:
    """The streams of every job, each with the count of its missing events; and warnings."""
    tail = Tail(settings)
    streams: dict[str, StreamStatus] = {}
    for time_ms, batch in tail.batches():
        status.merge_reports(streams, status.reports(batch, logged_ns=time_ms * 10**6))
    warnings = list(tail.warnings)
    files = settings.open_store()
    for job in job_folders(files):
        try:
            inventory = Inventory(files, job)
            status.merge_reports(streams, _with_missing_counts(inventory, streams))
        except (BadInput, RetryLater) as error:
            warnings.append(f"a job is left out: {error}")
        else:
            warnings += damage_warnings(inventory)
    return list(streams.values()), warnings


def _with_missing_counts(
    inventory: Inventory, in_tail: dict[str, StreamStatus]
) -> Iterator[StreamStatus]:
    inventory.check_file_ends()
    seen = inventory.seen()
    for key, stream in (inventory.streams | inventory.recover_streams(in_tail)).items():
        yield replace(
            stream, missing=seen.count_missing(key, stream.events) + inventory.count_lost(key)
        )
