"""Shortens a selection until a trace viewer can open it."""

from dataclasses import replace

from ticktrace_store.reader import JobReader, Query

_FIRST_LOOK_BACK_NS = 60 * 10**9
_LOOK_BACK_GROWTH = 8


def fit(reader: JobReader, query: Query, events: int) -> tuple[Query, list[str]]:
    """The end of a query's time that has about so many events, and warnings of what is left out.

    The hosts' samples are counted apart. They go on through a hang, and would crowd out its steps.
    """
    if query.steps:
        return query, []
    hosts = [stream for stream in query.streams if stream.role == "host"]
    processes = [stream for stream in query.streams if stream.role != "host"]
    warnings = []

    since_ns = _since_of_last(reader, replace(query, streams=processes), events)
    if since_ns is not None:
        query = replace(query, since_ns=since_ns)
        warnings.append(
            f"the range has over {events:,} events, so this is its last"
            f" {(_end_ns(query) - since_ns) / 1e9:,.1f} s; choose fewer ranks for a longer time"
        )

    if _since_of_last(reader, replace(query, streams=hosts), events) is not None:
        query = replace(query, streams=processes)
        warnings.append(
            f"over {events:,} samples of its hosts are left out; choose a shorter time to see them"
        )
    return query, warnings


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
