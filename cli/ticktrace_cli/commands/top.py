"""`ticktrace top`."""

from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings


@with_settings
def top(
    settings: Settings,
    job: Annotated[str | None, option("job", "Only this job. Default: all.")] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame, as it does into a pipe.")
    ] = False,
) -> None:
    """Watch the running jobs: their findings, and where each rank's time goes. Ctrl-C ends it."""
    from ticktrace_query._monitor import monitoring
    from ticktrace_reports.top import show

    with monitoring(settings, None if job is None else notation.job_name(job)) as monitor:
        console.warn(monitor.warnings)
        show(monitor, once)
