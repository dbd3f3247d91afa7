"""Shortens a selection until a trace viewer can open it."""

from dataclasses import replace

from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query._last_steps import LastSteps, find_last_steps
from ticktrace_query._stored_job import StoredJob
from ticktrace_store.reader import JobReader, Query

_FIRST_LOOK_BACK_NS = 60 * 10**9
_LOOK_BACK_GROWTH = 8


def fit(
    stored: StoredJob, attempt: Attempt, query: Query, events: int
) -> tuple[list[Query], list[str]]:
    """Queries for about so many of a query's events, and warnings of what is left out.

    They are the last ones, unless the job has stopped making steps. Loaders and other threads go on
    through a hang, and would crowd those out. The hosts' samples are counted apart.
    """
    if query.steps or not query.streams:
        return [query], []
    reader = stored.reader
    last_steps = find_last_steps(stored, attempt, query)
    if last_steps and last_steps.overdue_ns < _end_ns(query):
        queries = _last_steps_and_end(reader, query, events, last_steps)
    else:
        queries = [_shortened(reader, query, events)]
    warnings = _time_warnings(query, queries, events)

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


def _shortened(reader: JobReader, query: Query, events: int) -> Query:
    since_ns = _since_of_last(reader, _of_processes(query), events)
    return query if since_ns is None else replace(query, since_ns=since_ns)


def _last_steps_and_end(
    reader: JobReader, query: Query, events: int, last: LastSteps
) -> list[Query]:
    """Two queries with half of the events each, or one if nothing need be left out between them."""
    afterwards = replace(query, since_ns=last.overdue_ns + 1)
    asked_end = replace(query, since_ns=max(query.since_ns, afterwards.since_ns))
    if query.since_ns > last.end_ns - last.usual_ns:  # The time has no whole step.
        query = replace(query, since_ns=last.start_ns)
    elif _shortened(reader, query, events) == query:
        return [query]
    end = _shortened(reader, asked_end, events // 2)
    if end == afterwards:
        return [_shortened(reader, query, events)]
    return [_shortened(reader, replace(query, until_ns=last.overdue_ns), events // 2), end]


def _time_warnings(asked: Query, queries: list[Query], events: int) -> list[str]:
    """Says how the time of these queries differs from what was asked for."""
    end = queries[-1]
    last_seconds = f"its last {(_end_ns(end) - end.since_ns) / 1e9:,.1f} s"
    if len(queries) > 1:
        return [
            f"the job has stopped making steps, so this is its last steps and {last_seconds};"
            f" the {(end.since_ns - queries[0].until_ns) / 1e9:,.1f} s between them are left out"
        ]
    if end.since_ns < asked.since_ns:
        return [f"the job has stopped making steps, so this is {last_seconds}, with its last steps"]
    if end.since_ns > asked.since_ns:
        return [
            f"the range has over {events:,} events, so this is {last_seconds}; choose fewer ranks"
            " for a longer time"
        ]
    return []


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
