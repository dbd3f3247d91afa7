import sys
from contextlib import closing, suppress
from typing import Annotated

import typer

from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings, option, with_settings

_FRAME_SECONDS = 1.0


@with_settings
def top(
    settings: Settings,
    job: Annotated[str | None, option("job", "Only this job. Default: all.")] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame, as it does into a pipe.")
    ] = False,
) -> None:
    """Watch the running jobs: their findings, and where each rank's time goes. Ctrl-C ends it."""
    from rich.console import Console
    from rich.live import Live

    from ticktrace_query import _source
    from ticktrace_reports.top import Monitor, frame

    _source.require_log(settings)
    settings = log_choice.find(settings)
    only, is_terminal = None if job is None else notation.job_name(job), sys.stdout.isatty()
    screen = Console(highlight=False, markup=False, width=None if is_terminal else 200)
    with closing(settings.open_log()) as log, closing(Monitor(log, only)) as monitor:
        _source.warn_of_lag(log, settings)
        monitor.read(0)
        if once or not is_terminal:
            screen.print(frame(monitor, screen.height if is_terminal else 1 << 20))
            return
        with (
            suppress(KeyboardInterrupt),
            Live(console=screen, screen=True, auto_refresh=False) as live,
        ):
            while True:
                live.update(frame(monitor, screen.height), refresh=True)
                monitor.read(_FRAME_SECONDS)
