"""`ticktrace run`."""

import os
from typing import Annotated

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import option, with_setting_flags
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, variable

# As Typer reads them for the other commands.
_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("", "0", "false", "f", "no", "n", "off")


@with_setting_flags
def run(
    setting_flags: dict[str, str | None],
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")],
    job: Annotated[str | None, option("job", "The job's name. Default: the script's.")] = None,
    files: Annotated[
        str, option("files", f"Format of the rolling trace files: {', '.join(RollingFormat)}.")
    ] = RollingFormat.CHROME.value,
    auto_capture: Annotated[
        bool, typer.Option("--auto-capture", help=flags.AUTO_CAPTURE_HELP)
    ] = False,
    captures_per_hour: Annotated[
        str, option("captures-per-hour", flags.CAPTURES_PER_HOUR_HELP)
    ] = str(flags.CAPTURES_PER_HOUR),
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
        budget = _capture_budget(auto_capture, captures_per_hour)
    except BadInput as error:
        raise typer.Exit(launch.run_untraced(command, error)) from None
    raise typer.Exit(launch.run_and_report(settings, command, job, RollingFormat(files), budget))


def _capture_budget(is_flag_given: bool, per_hour: str) -> int:
    """How many automatic captures a job gets in an hour. Typer would refuse a wrong variable."""
    name = variable("auto-capture")
    text = os.environ.get(name, "").strip().lower()
    if not is_flag_given and text not in _ON + _OFF:
        raise BadInput(f"{name} is {text!r}, expected 1 or 0")
    if not (per_hour.strip().isdecimal() and len(per_hour) < 10):
        raise BadInput(f"--captures-per-hour is {per_hour!r}, expected a whole number from 0")
    return int(per_hour) if is_flag_given or text in _ON else 0
