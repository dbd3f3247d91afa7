"""The part of a job that a URL asks for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ticktrace_query import Job, Traces
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation

PARAMETERS = ("job", "attempt", "from", "to", "last", "ranks", "steps")
_MAX_RANGES = 64


@dataclass(frozen=True)
class TraceSelection:
    """A job's attempt, and some of its ranks, steps and time. None is all."""

    job: str
    attempt: str | None
    ranks: str | None
    steps: str | None
    since_ns: int | None
    until_ns: int | None
    last_ns: int | None  # the length of the time, if the URL gave that instead of its start

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> Self:
        """Raises BadInput for a parameter that is wrong. Empty ones, as forms send, are ignored."""
        texts = non_empty(parameters)
        if "job" not in texts:
            raise BadInput("the address names no job, expected ?job=NAME")
        for name in ("ranks", "steps"):
            if len(notation.ranges(name, texts.get(name))) > _MAX_RANGES:
                raise BadInput(f"ranks and steps take {_MAX_RANGES} ranges each at the most")

        until_ns = _time_ns("to", texts["to"]) if "to" in texts else None
        since_ns = None
        last_ns = None
        if "last" in texts:
            last_ns = notation.age_ns("last", texts["last"])
            since_ns = (time.time_ns() if until_ns is None else until_ns) - last_ns
        elif "from" in texts:
            since_ns = _time_ns("from", texts["from"])
        if since_ns is not None and until_ns is not None and since_ns > until_ns:
            raise BadInput("from is after to")
        return cls(
            job=texts["job"],
            attempt=texts.get("attempt"),
            ranks=texts.get("ranks"),
            steps=texts.get("steps"),
            since_ns=since_ns,
            until_ns=until_ns,
            last_ns=last_ns,
        )

    def open(self, traces: Traces) -> Job:
        """The named attempt, or the last that had started by the end of the time."""
        return traces.job(self.job, self.attempt, started_by=self.until_ns)

    def since_in(self, job: Job) -> tuple[int | None, list[str]]:
        """The start of the time, and a warning if that had to be moved back into the job.

        A job's series outlive it, so a point of a graph may lie after its end.
        """
        if not self.last_ns or self.since_ns is None or self.since_ns <= job.last_seen_ns:
            return self.since_ns, []
        end = notation.rfc3339(job.last_seen_ns)
        warning = f"the job was last heard of at {end}, and this is its end"
        return job.last_seen_ns - self.last_ns, [warning]


def non_empty(parameters: Mapping[str, str]) -> dict[str, str]:
    """Those of a URL's parameters that select something."""
    return {name: parameters[name] for name in PARAMETERS if parameters.get(name)}


def _time_ns(name: str, text: str) -> int:
    """A time as commands take it, or in Unix milliseconds, as Grafana gives it."""
    if text.isascii() and text.isdigit() and len(text) <= 13:
        return min(int(text) * 10**6, notation.LATEST_NS)
    return notation.time_ns(name, text)
