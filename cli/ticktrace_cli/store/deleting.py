"""`ticktrace delete`: makes sure that a job is over and wanted gone, and removes it."""

import time
from collections.abc import Callable
from contextlib import closing

from ticktrace_cli import console
from ticktrace_query._concluding import MAX_SILENCE_NS
from ticktrace_query._job_rows import read_rows
from ticktrace_query._tail import Tail
from ticktrace_reports.text import printable
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.messages import EVERY_JOB
from ticktrace_schemas.status import StreamStatus
from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings
from ticktrace_store import deletion, layout
from ticktrace_store.layout import JobFolder
from ticktrace_transport.flush import send_flush

_MAX_WAIT_SECONDS = 15  # for the trace sink to commit past the job


def delete(settings: Settings, name: str, confirm: Callable[[str], None]) -> None:
    """Raises BadInput for a job that is not there or is running. `confirm` raises for a no."""
    job = notation.job_name(name)
    files = settings.open_store()
    in_tail = _in_tail(settings, job)
    attempts, _ = read_rows(files, JobFolder(layout.job_folder(job)), in_tail)
    file_count, size = deletion.measure(files, job)
    if not attempts and not file_count:
        raise BadInput(f"there is no job {job!r} in {settings.store}; `ticktrace jobs` lists them")
    for attempt in attempts:
        is_heard = time.time_ns() - attempt["received_ns"] < MAX_SILENCE_NS
        if attempt["state"] == "running" and is_heard:
            raise BadInput(
                f"attempt {attempt['attempt']!r} of job {job!r} is running, and would be stored"
                " again; end it, or wait until it has been silent for 10 minutes"
            )

    contents = f"attempts: {len(attempts):,}, files: {file_count:,}, {size / 1e6:,.1f} MB"
    confirm(printable(f"Delete job {job!r} from {settings.store} for good ({contents})?"))
    if in_tail:
        _wait_until_committed(settings, job)
    deletion.delete(files, job)
    console.print_line(f"Deleted job {job!r}; {contents}")


def _in_tail(settings: Settings, job: str) -> dict[str, StreamStatus]:
    """The job's heartbeats in the part of the log that a trace sink would read again."""
    tail = Tail(settings)
    streams = tail.heartbeats(job)
    if tail.problems:
        raise RetryLater(
            f"the log may have more of job {job!r}, so nothing is deleted: {tail.problems[0]}"
        )
    return streams


def _wait_until_committed(settings: Settings, job: str) -> None:
    """Other jobs' events may hold the sink's offset back, so all are flushed."""
    for of_log in log_choice.feeding(settings):
        with closing(of_log.open_log()) as log:
            send_flush(log, EVERY_JOB)
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while _in_tail(settings, job):
        if time.monotonic() > deadline:
            fix = "start the trace sink" if settings.brokers else "run `ticktrace serve --drain`"
            raise RetryLater(
                f"the log has events of job {job!r} that would be stored again, so nothing is"
                f" deleted; {fix}, and try again"
            )
        time.sleep(0.5)
