import json
import sys
from collections import defaultdict
from typing import Annotated, Any

import typer

from ticktrace_cli import console
from ticktrace_cli.settings import PROBE_JOB, Settings, with_settings

_TEXT, _NUMBERS = (
    ["job", "attempt", "state", "started", "last_seen"],
    ["ranks", "events", "dropped", "missing"],
)


@with_settings
def jobs(
    settings: Settings,
    every: Annotated[
        bool, typer.Option("--all", help="Every attempt, not just the latest.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the jobs, oldest first."""
    from ticktrace_analysis.attempts import attempts
    from ticktrace_cli.views import source

    streams = defaultdict(list)
    for stream in source.all_streams(settings):
        if every or stream.job != PROBE_JOB:
            streams[stream.job].append(stream)
    found = [one for job in streams.values() for one in attempts(job)[0 if every else -1 :]]
    rows: list[dict[str, Any]] = [
        {
            "job": attempt.streams[0].job,
            "attempt": attempt.name,
            "state": attempt.state,
            "started": console.rfc3339(attempt.started_ns),
            "last_seen": console.rfc3339(
                max(s.started_ns if s.imported else s.seen_ns for s in attempt.streams)
            ),
            "ranks": attempt.ranks,
            "events": attempt.events,
            "dropped": attempt.dropped,
            "missing": attempt.missing,
        }
        for attempt in sorted(found, key=lambda attempt: attempt.started_ns)
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        header = [column.upper().replace("_", " ") for column in _TEXT + _NUMBERS]
        cells = [[str(row[column]) for column in _TEXT + _NUMBERS] for row in rows]
        console.print_table(header, cells, len(_TEXT), sys.stdout)
    else:
        console.say(f"no jobs in {settings.store}; try `ticktrace demo`")
