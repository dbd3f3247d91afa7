"""What every view reads: the store, and the part of the log that is not in it yet."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from ticktrace._shared import selectors
from ticktrace_analysis.model import attempts
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_cli import console
from ticktrace_processors.convert import Convert
from ticktrace_processors.pair import Pair
from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import Status
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings
from ticktrace_sinks.traces import TraceSink
from ticktrace_store import heartbeats
from ticktrace_store.inventory import Inventory, job_folders
from ticktrace_store.reader import JobReader
from ticktrace_transport import tail
from ticktrace_transport.log import Log

_CATCH_UP_SECONDS = 2.0
_MAX_NAMED = 5
_OVERLAP_NS = 500_000_000  # A host's samples end a moment after its trainers.


class NotFound(BadInput):
    """What was asked for is not in the store."""


def all_streams(settings: Settings) -> list[Status]:
    """Those of every job, each with the events that the store lacks of it."""
    known: dict[str, Status] = {}
    for time_ms, batch in _tail(settings, []):
        status.merge(known, status.reports(batch, logged_ns=time_ms * 10**6))
    files = settings.open_store()
    for job in job_folders(files):
        try:
            status.merge(known, _audited(Inventory(files, job), known))
        except (BadInput, RetryLater) as error:
            console.say(f"warning: a job is left out: {error}")
    return list(known.values())


def _audited(inventory: Inventory, in_tail: dict[str, Status]) -> Iterator[Status]:
    inventory.check_file_ends()
    seen = inventory.seen()
    for key, stream in (inventory.streams | inventory.recover_streams(in_tail)).items():
        yield replace(stream, missing=seen.missing(key, stream.events) + inventory.lost(key))
    warn_of_damage(inventory)


def stored_streams(settings: Settings) -> Iterator[Status]:
    """Those whose heartbeats can be read, and nothing of the others."""
    files = settings.open_store()
    for job in job_folders(files):
        with suppress(BadInput, RetryLater):
            yield from heartbeats.load(files, job).values()


def warn_of_damage(inventory: Inventory) -> None:
    for damage in list(inventory.damaged.values())[:_MAX_NAMED]:
        console.say(f"warning: {damage}; restore it, or remove it")


def open_job(
    settings: Settings, job: str, attempt: str | None, until_ns: float = math.inf
) -> tuple[JobReader, Attempt]:
    """The latest attempt that had started by then, unless one is named."""
    reader, found = open_attempts(settings, job)
    if attempt is None:
        latest = ([one for one in found if one.started_ns <= until_ns] or found)[-1]
        _tell_of_concurrent(latest, found)
        return reader, latest
    if not (named := attempts.find(found, attempt)):
        names = ", ".join(repr(one.name) for one in found[-10:])
        raise NotFound(f"job {job!r} has no attempt {attempt!r}; its latest are {names}")
    return reader, named


def open_attempts(settings: Settings, job: str) -> tuple[JobReader, list[Attempt]]:
    """All of a job's attempts, of which there is at least one."""
    problems: list[str] = []
    reader = JobReader(settings.open_store(), job, _tail(settings, problems))
    reader.tail_problems = problems
    if not (found := attempts.attempts(reader.streams.values())):
        raise NotFound(f"there is no job {job!r} in {settings.store}; `ticktrace jobs` lists them")
    return reader, found


def _tell_of_concurrent(shown: Attempt, found: list[Attempt]) -> None:
    """Someone else may run a script of the same name."""
    traced = [one for one in found if one is not shown and not one.streams[0].imported]
    since_ns = shown.started_ns + _OVERLAP_NS
    if others := [
        one for one in traced if one.started_ns <= shown.started_ns and since_ns < one.seen_ns
    ]:
        names = ", ".join(f"{one.name!r} ({one.state})" for one in others[-_MAX_NAMED:])
        more = f" and {len(others) - _MAX_NAMED:,} more" if others[_MAX_NAMED:] else ""
        console.say(
            f"this is attempt {shown.name!r}, the latest; at the same time ran {names}{more}."
            " Choose one with --attempt"
        )


def of_ranks(attempt: Attempt, ranks: selectors.Ranges) -> list[Status]:
    """With the samples of the hosts that they are on."""
    chosen = [s for s in attempt.streams if s.role != "host" and selectors.selects(ranks, s.rank)]
    hosts = {stream.host for stream in chosen}
    return chosen + [s for s in attempt.streams if s.role == "host" and s.host in hosts]


def require_log(settings: Settings) -> None:
    if not _has_log(settings):
        raise BadInput(
            f"there is no log in {settings.log_home}; run this on the job's host, with its --dir,"
            " or set --brokers"
        )


def _has_log(settings: Settings) -> bool:
    return bool(settings.brokers) or (settings.log_home / "log").is_dir()


def _tail(settings: Settings, problems: list[str]) -> Iterator[tuple[int, Batch]]:
    """Warns of whatever keeps events from it, and adds that to `problems`."""
    try:
        for own in log_choice.feeding(settings) if _has_log(settings) else ():
            with closing(own.open_log()) as log:
                problems += warn_of_lag(log, settings)
                if settings.brokers and not settings.open_store().names("streams"):
                    problems += _warn_if_stored_elsewhere(log, settings.store)
                yield from tail.uncommitted(log, TraceSink.stage)
    except RetryLater as error:
        console.say(f"warning: showing the store alone, which may be minutes behind: {error}")
        problems.append(str(error))


def warn_of_lag(log: Log, settings: Settings) -> list[str]:
    """Gives what it has warned of."""
    fix = "is it running?" if settings.brokers else "run `ticktrace serve --drain`"
    for step in (Convert, Pair):
        # Workers on the embedded log come and go, and may leave a tick or a sweep behind.
        if not settings.brokers and not tail.has_events(log, step.stage, step.topic):
            continue
        if lag := tail.lag_after(log, step.stage, step.topic, _CATCH_UP_SECONDS):
            problem = f"{step.stage} lags by {lag} records; {fix}"
            console.say(f"warning: events are missing: {problem}")
            return [problem]
    return []


def _warn_if_stored_elsewhere(log: Log, store: str) -> list[str]:
    if not any(each.offset for each in log.checkpoints(TraceSink.stage, Topic.TIMELINE)):
        return []
    problem = (
        f"the trace sink has committed, but {store} is empty;"
        " set TICKTRACE_STORE to the sink's store"
    )
    console.say(f"warning: events may be missing: {problem}")
    return [problem]
