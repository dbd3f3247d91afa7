"""`ticktrace run`."""

from functools import partial
from typing import Annotated

import typer

from ticktrace_cli.commands.flags import option, with_setting_flags
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings


@with_setting_flags
def run(
    setting_flags: dict[str, str | None],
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
    from ticktrace_cli.run.summary import summarise
    from ticktrace_cli.run.tracer import TracePlan

    try:  # The command runs even if a flag is wrong, so these are not left to Typer.
        settings = Settings.resolve(**setting_flags)
        job = None if job is None else notation.job_name(job)
        if files not in list(RollingFormat):
            raise BadInput(f"--files is {files!r}, expected one of {', '.join(RollingFormat)}")
    except BadInput as error:
        raise typer.Exit(launch.run_untraced(command, error)) from None
    run_id = launch.new_run_id()
    plan = TracePlan(
        run_id,
        job,
        RollingFormat(files),
        waits_for_store=not settings.brokers,
        on_end=partial(summarise, settings, run_id),
    )
    raise typer.Exit(launch.launch(settings, command, plan).code)
