"""`ticktrace ship`."""

from typing import Annotated

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_cli.workers.shipping import ShipOptions, ship_in_small_process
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
    options = ShipOptions(drain, exit_when_idle, sidecar, metrics_host, metrics_port)
    ship_in_small_process(settings, options)
