"""The list of jobs."""

import time
from collections import defaultdict
from typing import Any

from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_cli import console
from ticktrace_query import _source
from ticktrace_settings.settings import DOCTOR_JOB, Settings

TEXTS = ["job", "attempt", "state", "started", "last_seen"]
NUMBERS = ["ranks", "events", "dropped", "missing"]
_LATELY_NS = 600 * 10**9


def rows(settings: Settings, every: bool) -> list[dict[str, Any]]:
    """Oldest first: each job's latest attempt and those that run, or every one."""
    streams = defaultdict(list)
    for stream in _source.all_streams(settings):
        if every or stream.job != DOCTOR_JOB:
            streams[stream.job].append(stream)
    found = []
    for job in streams.values():
        *earlier, latest = attempts(job)
        found += [*(one for one in earlier if every or _is_running(one)), latest]
    return [
        {
            "job": attempt.job,
            "attempt": attempt.name,
            "state": attempt.state,
            "started": console.rfc3339(attempt.started_ns),
            "last_seen": console.rfc3339(attempt.seen_ns),
            **{name: getattr(attempt, name) for name in NUMBERS},
        }
        for attempt in sorted(found, key=lambda attempt: attempt.started_ns)
    ]


def _is_running(attempt: Attempt) -> bool:
    """One whose hosts were lost never reports its end."""
    return attempt.state == "running" and time.time_ns() - attempt.heard_ns < _LATELY_NS
