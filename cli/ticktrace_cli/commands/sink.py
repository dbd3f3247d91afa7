"""`ticktrace sink`."""

from functools import partial
from typing import Annotated

import typer

from ticktrace_cli.capture.live_workers import with_auto_capture
from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.supervising import run_until_stopped
from ticktrace_settings.settings import Settings

app = typer.Typer(help="Run one sink: traces or prometheus.", no_args_is_help=True)


@app.command()
@with_settings
def traces(
    settings: Settings,
    files: flags.TraceFiles = wiring.RollingFormat.CHROME,
    roll: flags.RollSeconds = wiring.ROLL_SECONDS,
    retention: flags.Retention = None,
    summary_retention: flags.SummaryRetention = None,
    drain: flags.Drain = False,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
) -> None:
    """Write the store's events, steps and incidents, and the rolling trace files."""
    from ticktrace_cli.workers import serving

    serving.write_store(
        settings,
        serving.StoreOptions(files, roll, retention, summary_retention),
        drain=drain,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
    )


@app.command()
@with_settings
def prometheus(
    settings: Settings,
    metrics_port: flags.MetricsPort = flags.METRICS_PORT,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
    shard: Annotated[int, option("shard", "Which share of the jobs this sink has.", min=0)] = 0,
    shards: Annotated[int, option("shards", "How many sinks share the jobs.", min=1)] = 1,
    auto_capture: flags.AutoCapture = False,
    captures_per_hour: flags.CapturesPerHour = flags.CAPTURES_PER_HOUR,
    drain: flags.Drain = False,
) -> None:
    """Diagnose the running jobs, and serve their metrics for Prometheus to scrape."""
    sink = partial(wiring.prometheus_sink, settings, shard=shard, shards=shards)
    budget = captures_per_hour if auto_capture and not drain else 0
    run_until_stopped(with_auto_capture(settings, sink, budget), drain, metrics_host, metrics_port)
