"""`ticktrace process`."""

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.supervising import run_until_stopped
from ticktrace_settings.settings import Settings

app = typer.Typer(help="Run one processor: convert, pair or summarize.", no_args_is_help=True)


@app.command()
@with_settings
def convert(
    settings: Settings,
    drain: flags.Drain = False,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
) -> None:
    """Turn counter ticks into Unix time: raw to timeline and halves."""
    run_until_stopped([wiring.convert(settings)], drain, metrics_host, metrics_port)


@app.command()
@with_settings
def pair(
    settings: Settings,
    grace: flags.GraceSeconds = wiring.GRACE_SECONDS,
    window: flags.WindowSeconds = wiring.WINDOW_SECONDS,
    max_halves: flags.MaxHalves = wiring.MAX_HALVES,
    drain: flags.Drain = False,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
) -> None:
    """Join each flow's end to its start: halves to timeline."""
    worker = wiring.pair(settings, grace, window, max_halves)
    run_until_stopped([worker], drain, metrics_host, metrics_port)


@app.command()
@with_settings
def summarize(
    settings: Settings,
    drain: flags.Drain = False,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
) -> None:
    """Sum up each rank's step as one row: timeline to steps."""
    run_until_stopped([wiring.summarize(settings)], drain, metrics_host, metrics_port)
