"""The list of jobs."""

from collections import defaultdict
from typing import Any

from ticktrace_analysis.attempts import attempts
from ticktrace_cli import console
from ticktrace_cli.settings import PROBE_JOB, Settings
from ticktrace_cli.views import source

TEXTS = ["job", "attempt", "state", "started", "last_seen"]
NUMBERS = ["ranks", "events", "dropped", "missing"]


def rows(settings: Settings, every: bool) -> list[dict[str, Any]]:
    """Oldest first: each job's latest attempt, or every one."""
    streams = defaultdict(list)
    for stream in source.all_streams(settings):
        if every or stream.job != PROBE_JOB:
            streams[stream.job].append(stream)
    found = [one for job in streams.values() for one in attempts(job)[0 if every else -1 :]]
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
