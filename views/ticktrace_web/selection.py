"""The part of a job that a URL asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ticktrace._shared import selectors
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_cli import console
from ticktrace_query import _source
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings
from ticktrace_store.reader import JobReader, Query

PARAMETERS = ("job", "attempt", "from", "to", "last", "ranks", "steps")
_MOST_RANGES = 64


@dataclass(frozen=True)
class TraceSelection:
    job: str
    attempt: str | None
    ranks: selectors.Ranges
    query: Query  # without its streams
    last_ns: int | None

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> "TraceSelection":
        """A form sends its empty fields too."""
        given = {name: text for name in PARAMETERS if (text := parameters.get(name))}
        if "job" not in given:
            raise BadInput("the address names no job, expected ?job=NAME")
        ranks, steps = (notation.ranges(name, given.get(name)) for name in ("ranks", "steps"))
        if max(len(ranks), len(steps)) > _MOST_RANGES:
            raise BadInput(f"ranks and steps take {_MOST_RANGES} ranges each at the most")
        query = Query([], steps)
        if "to" in given:
            query = replace(query, until_ns=_time_ns("to", given["to"]))
        if last_ns := notation.age_ns("last", given["last"]) if "last" in given else None:
            end_ns = query.until_ns if "to" in given else _time_ns("to", "0s")
            query = replace(query, since_ns=max(end_ns - last_ns, query.since_ns))
        elif "from" in given:
            query = replace(query, since_ns=_time_ns("from", given["from"]))
        if query.since_ns > query.until_ns:
            raise BadInput("from is after to")
        return cls(notation.job_name(given["job"]), given.get("attempt"), ranks, query, last_ns)

    def open(self, settings: Settings) -> tuple[JobReader, Attempt]:
        return _source.open_job(settings, self.job, self.attempt, self.query.until_ns)

    def of(self, attempt: Attempt) -> Query:
        """A job's series outlive it, so a point of a graph may lie after its end."""
        query = replace(self.query, streams=_source.of_ranks(attempt, self.ranks))
        end_ns = max(stream.seen_ns for stream in attempt.streams)
        if not self.last_ns or end_ns >= query.since_ns:
            return query
        console.say(f"the job was last heard of at {console.rfc3339(end_ns)}, and this is its end")
        return replace(query, since_ns=end_ns - self.last_ns)


def narrowed(query: Query, events: int) -> Query:
    """The end of its time, with about so many events if each process records at an even pace."""
    live = [s for s in query.streams if not s.imported and s.started_ns <= query.until_ns]
    if query.steps or not live:
        return query
    end_ns = min(max(s.seen_ns for s in live), query.until_ns)
    paces = [(s, s.events / max(s.seen_ns - s.started_ns, 1)) for s in live]

    def since(ns: int) -> float:
        return sum(p * max(min(s.seen_ns, end_ns) - max(s.started_ns, ns), 0) for s, p in paces)

    if (whole := since(query.since_ns)) <= events:
        return query
    length_ns = end_ns - max(min(s.started_ns for s in live), query.since_ns)
    while (found := since(end_ns - length_ns)) > events:
        length_ns = int(length_ns * min(events / found, 0.9))
    console.say(
        f"the range has about {whole:,.0f} events, so this is its last {length_ns / 1e9:,.1f} s;"
        " choose fewer ranks for a longer time"
    )
    return replace(query, since_ns=end_ns - length_ns)


def _time_ns(name: str, text: str) -> int:
    """Grafana gives Unix milliseconds."""
    if text.isascii() and text.isdigit() and len(text) <= 13:
        return min(int(text) * 10**6, notation.LATEST_NS)
    return notation.time_ns(name, text)
