import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, option, with_setting_flags

if TYPE_CHECKING:
    from ticktrace_schemas.status import Status

_MAX_REPORTS = 16  # of one job
_TRACE = "trace", "export", "-o", "trace.pftrace"


@with_setting_flags
def run(
    given: dict[str, str | None],
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
    job: Annotated[str | None, option("job", "The job's name. Default: the script's.")] = None,
    files: Annotated[
        str, option("files", f"Format of the rolling trace files: {', '.join(RollingFormat)}.")
    ] = RollingFormat.CHROME.value,
) -> None:
    """Run a command traced, and exit with its code, whatever becomes of the trace.

    Without brokers this also runs the pipeline, and ends with the report once all is stored.
    """
    from ticktrace_cli.run import launch
    from ticktrace_cli.run.tracer import Plan

    run_id = launch.new_run_id()
    try:
        settings = Settings.resolve(**given)
        job = None if job is None else notation.job_name(job)
        if files not in list(RollingFormat):
            raise BadInput(f"--files is {files!r}, expected one of {', '.join(RollingFormat)}")
    except BadInput as error:
        raise typer.Exit(launch.run_untraced(command, error)) from None
    plan = Plan(
        run_id,
        job,
        RollingFormat(files),
        not settings.brokers,
        partial(_conclude, settings, run_id),
    )
    raise typer.Exit(launch.launch(settings, command, plan).code)


def _conclude(settings: Settings, run_id: str, attempts: dict[str, str]) -> None:
    if settings.brokers:
        for job, attempt in sorted(attempts.items()):
            _hint(settings, job, attempt, "report", "report")
            _hint(settings, job, attempt, *_TRACE)
        return
    try:
        _summarise(settings, run_id)
    except (BadInput, RetryLater) as error:
        console.say(str(error))


def _summarise(settings: Settings, run_id: str) -> None:
    """Reports on the attempts of this run, whatever else has run under their jobs' names."""
    from ticktrace_query import _report, _source
    from ticktrace_reports import report_text

    def is_ours(stream: "Status") -> bool:
        return run_id in (stream.run, stream.launch)  # A `run` inside this one has it as a launch.

    jobs = sorted({stream.job for stream in _source.stored_streams(settings) if is_ours(stream)})
    if not jobs:
        console.say("no events were recorded: tracing was off, or the command makes none")
    for job in jobs:
        reader, found = _source.open_attempts(settings, job)
        own = [attempt for attempt in found if any(map(is_ours, attempt.streams))]
        if earlier := len(own[:-_MAX_REPORTS]):
            console.say(f"`ticktrace jobs --all` lists the {earlier:,} attempts before these")
        for attempt in own[-_MAX_REPORTS:]:
            report_text.show(_report.of_store(settings, reader, attempt), sys.stderr)
            _hint(settings, job, attempt.name, *_TRACE)
            if attempt is not own[-1]:
                print(file=sys.stderr)


def _hint(settings: Settings, job: str, attempt: str, what: str, command: str, *more: str) -> None:
    words = ["ticktrace", command, *settings.flags(), f"--job={job}", f"--attempt={attempt}", *more]
    print(f"\nFor its {what}: {console.printable(shlex.join(words))}", file=sys.stderr)
