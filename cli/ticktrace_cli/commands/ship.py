"""`ticktrace ship`."""

from typing import Annotated

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.supervising import run_until_stopped
from ticktrace_settings.settings import Settings


@with_settings
def ship(
    settings: Settings,
    drain: flags.Drain = False,
    exit_when_idle: Annotated[
        bool, typer.Option("--exit-when-idle", help="Exit when the folder has no rings.")
    ] = False,
    sidecar: Annotated[
        bool,
        typer.Option(
            "--sidecar", help="Start again after any error or kill, and always exit with 0."
        ),
    ] = False,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
) -> None:
    """Ship the rings of this host's training processes to the log.

    The library starts one by itself, unless TICKTRACE_SHIPPER=external.
    """
    if sidecar:
        from ticktrace_cli.workers.sidecar import supervise

        supervise(lambda: wiring.shipper(settings), metrics_host, metrics_port)
    else:
        shipper = wiring.shipper(settings, exit_when_idle)
        run_until_stopped([shipper], drain, metrics_host, metrics_port)
