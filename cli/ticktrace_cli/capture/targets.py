"""Finds the running processes that a capture is to be asked of."""

from ticktrace._shared import selectors
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_cli import console
from ticktrace_cli.capture.follower import Follower
from ticktrace_cli.capture.options import CaptureOptions
from ticktrace_query import NotFound, Traces
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import StreamStatus

_MAX_SEARCH_SECONDS = 15.0
_ROLL_CALL_SECONDS = 2.5  # Every shipper reports once a second.


def find_targets(follower: Follower, traces: Traces, options: CaptureOptions) -> list[StreamStatus]:
    """Listens to the job until its ranks have reported, and if need be until one has stepped."""
    has_steps = bool(options.step_count or options.recording.steps)
    roles = ("trainer",) if has_steps else ("trainer", "worker")
    stored_streams = _streams_of_named_attempt(traces, options)

    def running() -> list[StreamStatus]:
        """The processes of the latest attempt that has any."""
        alive = (stream for stream in follower.streams.values() if not stream.has_ended)
        for attempt in reversed(attempts(alive)):
            streams = [stream for stream in attempt.streams if stream.role in roles]
            if streams and _is_wanted(attempt, options.attempt, stored_streams):
                return streams
        return []

    if not follower.read_until(running, min(_MAX_SEARCH_SECONDS, options.timeout_seconds)):
        raise RetryLater(
            f"no process of job {options.job!r} is {'training' if has_steps else 'running'};"
            " see `ticktrace jobs`, and `ticktrace doctor` if it should be"
        )
    follower.read_until(lambda: False, _ROLL_CALL_SECONDS)
    streams = running()
    ranks = options.recording.ranks
    _check_ranks(streams, ranks)

    targets = [stream for stream in streams if selectors.selects(ranks, stream.rank)]
    paces = [follower.paces[stream.stream] for stream in targets]

    def has_stepped() -> bool:
        return any(pace.is_known for pace in paces)

    if options.step_count and not follower.read_until(has_stepped, options.timeout_seconds):
        raise RetryLater(f"job {options.job!r} has made no step in {options.timeout_seconds:g} s")
    return targets


def _streams_of_named_attempt(traces: Traces, options: CaptureOptions) -> set[str]:
    if not options.attempt:
        return set()
    try:
        return traces.job(options.job, options.attempt).streams
    except NotFound:
        return set()


def _is_wanted(attempt: Attempt, name: str | None, stored_streams: set[str]) -> bool:
    if not name:
        return True
    if stored_streams:  # Names count the earlier attempts, which only the store knows of.
        return any(stream.stream in stored_streams for stream in attempt.streams)
    return name in (attempt.name, *attempt.aliases)


def _check_ranks(streams: list[StreamStatus], named: selectors.Ranges) -> None:
    """A named rank that does not run is an error; any other of the world gets a warning."""
    present = {stream.rank for stream in streams}
    world_size = max((stream.world_size for stream in streams), default=1)
    expected = named or [(0, world_size - 1)]
    past_present = max(present, default=0) + 1
    absent = [
        (rank, rank)
        for rank in range(past_present)
        if rank not in present and selectors.selects(expected, rank)
    ]
    absent += [(max(first, past_present), last) for first, last in expected if last >= past_present]
    if not absent:
        return
    problem = f"rank {selectors.format_ranges(absent)} is not running"
    if named or not present:
        running = selectors.format_ranges([(rank, rank) for rank in present]) or "none"
        raise BadInput(f"{problem}; these are: {running}")
    console.warn([problem])
