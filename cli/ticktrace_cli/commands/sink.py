from typing import Annotated

import typer

from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import run_until_stopped
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings, option, with_settings

app = typer.Typer(help="Run one sink: traces or prometheus.", no_args_is_help=True)


@app.command()
@with_settings
def traces(
    settings: Settings,
    files: wiring.Files = wiring.RollingFormat.CHROME,
    roll: wiring.Roll = wiring.ROLL_SECONDS,
    retention: wiring.Retention = None,
    drain: wiring.Drain = False,
    metrics_port: wiring.Port = None,
    metrics_host: wiring.Host = wiring.METRICS_HOST,
) -> None:
    """Write the Parquet store and the rolling trace files."""
    sink = log_choice.ClaimingSink(settings, wiring.trace_sink(settings, files, roll, retention))
    run_until_stopped([sink], drain, metrics_host, metrics_port)


@app.command()
@with_settings
def prometheus(
    settings: Settings,
    metrics_port: wiring.Port = wiring.METRICS_PORT,
    metrics_host: wiring.Host = wiring.METRICS_HOST,
    shard: Annotated[int, option("shard", "Which share of the jobs this sink has.", min=0)] = 0,
    shards: Annotated[int, option("shards", "How many sinks share the jobs.", min=1)] = 1,
    drain: wiring.Drain = False,
) -> None:
    """Serve the jobs' metrics for Prometheus to scrape."""
    worker = wiring.prometheus_sink(settings, shard, shards)
    run_until_stopped([worker], drain, metrics_host, metrics_port)
