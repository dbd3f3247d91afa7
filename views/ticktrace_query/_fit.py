"""Shortens a selection until a trace viewer can open it."""

from dataclasses import replace

from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query._last_steps import LastSteps, find_last_steps
from ticktrace_query._stored_job import StoredJob
from ticktrace_store.reader import JobReader, Query

_FIRST_LOOK_BACK_NS = 60 * 10**9
_LOOK_BACK_GROWTH = 8
_SHARE_FOR_THE_END = 4  # Of a job that has stopped making steps, the end gets one in so many.


def fit(
    stored: StoredJob, attempt: Attempt, query: Query, events: int
) -> tuple[list[Query], list[str]]:
    """Queries for about so many of a query's events, and warnings of what is left out.

    They are the last ones, unless the job has stopped making steps. Loaders and other threads go on
    through a hang, and would crowd those out. The hosts' samples are counted apart.
    """
    if query.steps:
        return [query], []
    reader = stored.reader
    queries = [query]
    warnings = []

    since_ns = _since_of_last(reader, _of_processes(query), events)
    if since_ns is not None:
        last_steps = find_last_steps(stored, attempt, query)
        queries = _steps_and_end(reader, query, events, last_steps) if last_steps else []
        queries = queries or [replace(query, since_ns=since_ns)]
        warnings.append(f"the range has over {events:,} events, so this is {_describe(queries)}")

    share = events // len(queries)
    crowded = [_since_of_last(reader, _of_hosts(each), share) is not None for each in queries]
    if any(crowded):
        queries = [
            _of_processes(each) if is_crowded else each
            for each, is_crowded in zip(queries, crowded, strict=True)
        ]
        warnings.append(
            f"over {share:,} samples of its hosts are left out; choose a shorter time to see them"
        )
    return queries, warnings


def _steps_and_end(reader: JobReader, query: Query, events: int, last: LastSteps) -> list[Query]:
    """The time of the last steps, and the end. None if little has happened between the two."""
    events_at_end = events // _SHARE_FOR_THE_END
    afterwards = replace(query, since_ns=last.overdue_ns + 1)
    end_since_ns = _since_of_last(reader, _of_processes(afterwards), events_at_end)
    if end_since_ns is None or last.overdue_ns >= _end_ns(query):
        return []
    steps = replace(query, until_ns=last.overdue_ns)
    steps_since_ns = _since_of_last(reader, _of_processes(steps), events - events_at_end)
    if steps_since_ns is not None:
        steps = replace(steps, since_ns=steps_since_ns)
    return [steps, replace(query, since_ns=end_since_ns)]


def _describe(queries: list[Query]) -> str:
    end = queries[-1]
    last_seconds = f"its last {(_end_ns(end) - end.since_ns) / 1e9:,.1f} s"
    if len(queries) == 1:
        return f"{last_seconds}; choose fewer ranks for a longer time"
    left_out_seconds = (end.since_ns - queries[0].until_ns) / 1e9
    return (
        f"its last steps and {last_seconds}; the {left_out_seconds:,.1f} s between them,"
        " in which the job made no step, are left out"
    )


def _of_processes(query: Query) -> Query:
    return replace(query, streams=[stream for stream in query.streams if stream.role != "host"])


def _of_hosts(query: Query) -> Query:
    return replace(query, streams=[stream for stream in query.streams if stream.role == "host"])


def _since_of_last(reader: JobReader, query: Query, events: int) -> int | None:
    """The time from which a query has so many events, or None if it has no more in all."""
    if sum(stream.events for stream in query.streams) <= events:
        return None
    start_ns = max(min(stream.started_ns for stream in query.streams), query.since_ns)
    end_ns = _end_ns(query)

    # It looks ever further back, so that it need not open each file of a long job.
    look_back_ns = _FIRST_LOOK_BACK_NS
    while True:
        is_whole = end_ns - look_back_ns <= start_ns
        recent = query if is_whole else replace(query, since_ns=end_ns - look_back_ns)
        ends_ns = reader.latest_ends_ns(recent, events + 1)
        if len(ends_ns) > events:
            return min(int(ends_ns[-max(events, 1)]), end_ns)
        if is_whole:
            return None
        look_back_ns *= _LOOK_BACK_GROWTH


def _end_ns(query: Query) -> int:
    """The end of a query's time, or the last heartbeat of its streams if that is earlier."""
    return min(max(stream.seen_ns for stream in query.streams), query.until_ns)
