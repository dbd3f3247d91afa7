"""`ticktrace run`."""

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

    try:  # The command runs even if a flag is wrong, so these are not left to Typer.
        settings = Settings.resolve(**setting_flags)
        job = None if job is None else notation.job_name(job)
        if files not in list(RollingFormat):
            raise BadInput(f"--files is {files!r}, expected one of {', '.join(RollingFormat)}")
    except BadInput as error:
        raise typer.Exit(launch.run_untraced(command, error)) from None
    raise typer.Exit(launch.run_and_report(settings, command, job, RollingFormat(files)))
