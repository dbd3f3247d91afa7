"""What every view reads: the store, and the part of the log that is not in it yet."""

import math
from collections.abc import Iterator
from contextlib import closing

from ticktrace import _selectors as selectors
from ticktrace_analysis.attempts import Attempt, attempts
from ticktrace_cli import console
from ticktrace_cli.settings import Settings
from ticktrace_processors.convert import Convert
from ticktrace_processors.pair import Pair
from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import Status
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.traces import TraceSink
from ticktrace_store import heartbeats
from ticktrace_store.files import Files
from ticktrace_store.reader import JobReader
from ticktrace_transport import tail
from ticktrace_transport.log import Log

_CATCH_UP_SECONDS = 2.0


class Unknown(BadInput):
    """What was asked for is not in the store."""


def all_streams(settings: Settings) -> list[Status]:
    known: dict[str, Status] = {}
    for _, batch in _tail(settings):
        status.merge(known, status.reports(batch))
    status.merge(known, heartbeats.load(Files(settings.store), None).values())
    return list(known.values())


def open_job(
    settings: Settings, job: str, attempt: str | None, until_ns: float = math.inf
) -> tuple[JobReader, Attempt]:
    """The latest attempt that had started by then, unless one is named."""
    reader = JobReader(Files(settings.store), job, _tail(settings))
    found = attempts(reader.streams.values())
    if not found:
        raise Unknown(f"there is no job {job!r} in {settings.store}; `ticktrace jobs` lists them")
    named = [one for one in found if attempt in (None, one.name)]
    if not named:
        names = ", ".join(repr(one.name) for one in found[-10:])
        raise Unknown(f"job {job!r} has no attempt {attempt!r}; its latest are {names}")
    return reader, ([one for one in named if one.started_ns <= until_ns] or named)[-1]


def of_ranks(attempt: Attempt, ranks: selectors.Ranges) -> list[Status]:
    """With the samples of the hosts that they are on."""
    chosen = [s for s in attempt.streams if s.role != "host" and selectors.selects(ranks, s.rank)]
    hosts = {stream.host for stream in chosen}
    return chosen + [s for s in attempt.streams if s.role == "host" and s.host in hosts]


def require_log(settings: Settings) -> None:
    if not _has_log(settings):
        raise BadInput(
            f"there is no log in {settings.data_dir}; set --dir or --brokers to the job's"
        )


def _has_log(settings: Settings) -> bool:
    return bool(settings.brokers) or (settings.data_dir / "log").is_dir()


def _tail(settings: Settings) -> Iterator[tuple[int, Batch]]:
    if not _has_log(settings):
        return
    try:
        with closing(settings.open_log()) as log:
            warn_of_lag(log, settings)
            if settings.brokers and not Files(settings.store).names("streams"):
                _warn_if_stored_elsewhere(log, settings.store)
            yield from tail.uncommitted(log, TraceSink.stage)
    except RetryLater as error:
        console.say(f"warning: showing the store alone, which may be minutes behind: {error}")


def warn_of_lag(log: Log, settings: Settings) -> None:
    fix = "is it running?" if settings.brokers else "run `ticktrace serve --drain`"
    for step in (Convert, Pair):
        # Workers on the embedded log come and go, and may leave a tick or a sweep behind.
        if not settings.brokers and not tail.has_events(log, step.stage, step.topic):
            continue
        if lag := tail.lag_after(log, step.stage, step.topic, _CATCH_UP_SECONDS):
            console.say(f"warning: events are missing: {step.stage} lags by {lag} records; {fix}")
            return


def _warn_if_stored_elsewhere(log: Log, store: str) -> None:
    if any(checkpoint.offset for checkpoint in log.checkpoints(TraceSink.stage, Topic.TIMELINE)):
        console.say(
            f"warning: events may be missing: the trace sink has committed, but {store} is empty;"
            " set TICKTRACE_STORE to the sink's store"
        )
