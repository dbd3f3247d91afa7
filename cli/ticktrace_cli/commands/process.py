import typer

from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import run_until_stopped
from ticktrace_settings.settings import Settings, with_settings

app = typer.Typer(help="Run one processor: convert or pair.", no_args_is_help=True)


@app.command()
@with_settings
def convert(
    settings: Settings,
    drain: wiring.Drain = False,
    metrics_port: wiring.Port = None,
    metrics_host: wiring.Host = wiring.METRICS_HOST,
) -> None:
    """Turn counter ticks into Unix time: raw to timeline and halves."""
    run_until_stopped([wiring.convert(settings)], drain, metrics_host, metrics_port)


@app.command()
@with_settings
def pair(
    settings: Settings,
    grace: wiring.Grace = wiring.GRACE_SECONDS,
    window: wiring.Window = wiring.WINDOW_SECONDS,
    max_halves: wiring.MaxHalves = wiring.MAX_HALVES,
    drain: wiring.Drain = False,
    metrics_port: wiring.Port = None,
    metrics_host: wiring.Host = wiring.METRICS_HOST,
) -> None:
    """Join each flow's end to its start: halves to timeline."""
    worker = wiring.pair(settings, grace, window, max_halves)
    run_until_stopped([worker], drain, metrics_host, metrics_port)
