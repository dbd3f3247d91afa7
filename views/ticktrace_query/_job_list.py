"""The list of jobs, from their heartbeats."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from ticktrace_analysis.model.arrays import INT64_MAX
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_query._stored_job import damage_warnings
from ticktrace_query._tables import with_warnings
from ticktrace_query._tail import Tail
from ticktrace_schemas import status
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import StreamStatus
from ticktrace_settings.settings import DOCTOR_JOB, Settings
from ticktrace_store import heartbeats
from ticktrace_store.inventory import Inventory, job_folders

_COUNTS = ("ranks", "events", "dropped", "missing")
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("job", "attempt", "state")]
    + [(name, pa.timestamp("us", "UTC")) for name in ("started", "last_seen")]
    + [(name, pa.int64()) for name in _COUNTS]
)
_MAX_SILENCE_NS = 600 * 10**9  # An attempt whose hosts were lost never reports its end.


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
    return with_warnings(pa.Table.from_pylist(list(map(_row, listed)), _SCHEMA), warnings)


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


def _is_running(attempt: Attempt) -> bool:
    return attempt.state == "running" and time.time_ns() - attempt.received_ns < _MAX_SILENCE_NS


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
