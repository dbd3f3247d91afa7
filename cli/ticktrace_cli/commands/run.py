import shlex
import sys
from typing import Annotated

import typer

from ticktrace_cli import console, parsing, wiring
from ticktrace_cli.settings import Settings, option, with_settings
from ticktrace_schemas.errors import BadInput, RetryLater

_LAST_STEPS = 2000  # A job's end should not wait for a long report.
_TRACE = "trace", "export", "-o", "trace.pftrace"


@with_settings
def run(
    settings: Settings,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
    job: Annotated[str | None, option("job", "The job's name. Default: the script's.")] = None,
    files: wiring.Files = wiring.TraceFiles.CHROME,
) -> None:
    """Run a command traced, and exit with its code.

    Without brokers this also runs the pipeline, and ends with the report once all is stored.
    """
    from ticktrace_cli.launch import launch

    job = None if job is None else parsing.job_name(job)
    outcome = launch(settings, command, job, files, None if settings.brokers else float("inf"))
    if outcome.stored:
        try:
            _summarise(settings, outcome.started_ns, outcome.attempt)
        except (BadInput, RetryLater) as error:
            console.say(str(error))
    else:
        for flushed in sorted(outcome.flushed):
            _hint(settings, flushed, "report", "report")
            _hint(settings, flushed, *_TRACE)
    raise typer.Exit(outcome.code)


def _summarise(settings: Settings, since_ns: int, attempt: str) -> None:
    from ticktrace_cli.views import report, report_text, source

    new = [s for s in source.all_streams(settings) if s.started_ns >= since_ns and not s.imported]
    # Other jobs may be running too, and a script may name its own attempt.
    jobs = sorted({s.job for s in [s for s in new if s.attempt.startswith(attempt)] or new})
    if not jobs:
        console.say("no events were recorded: tracing was off, or the command makes none")
    for job in jobs:
        opened = source.open_job(settings, job, None)
        report_text.show(report.of_store(settings, *opened, [], _LAST_STEPS), sys.stderr)
        _hint(settings, job, *_TRACE)


def _hint(settings: Settings, job: str, what: str, command: str, *more: str) -> None:
    words = ["ticktrace", command, *settings.flags(), f"--job={job}", *more]
    print(f"\nFor its {what}: {console.printable(shlex.join(words))}", file=sys.stderr)
