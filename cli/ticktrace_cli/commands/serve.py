"""`ticktrace serve`."""

from functools import partial

from ticktrace_cli.capture.live_workers import with_auto_capture
from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_cli.workers import wiring
from ticktrace_settings.settings import Settings


@with_settings
def serve(
    settings: Settings,
    metrics_port: flags.MetricsPort = flags.METRICS_PORT,
    metrics_host: flags.MetricsHost = flags.METRICS_HOST,
    files: flags.TraceFiles = wiring.RollingFormat.CHROME,
    roll: flags.RollSeconds = wiring.ROLL_SECONDS,
    retention: flags.Retention = None,
    summary_retention: flags.SummaryRetention = None,
    grace: flags.GraceSeconds = wiring.GRACE_SECONDS,
    window: flags.WindowSeconds = wiring.WINDOW_SECONDS,
    max_halves: flags.MaxHalves = wiring.MAX_HALVES,
    auto_capture: flags.AutoCapture = False,
    captures_per_hour: flags.CapturesPerHour = flags.CAPTURES_PER_HOUR,
    drain: flags.Drain = False,
) -> None:
    """Run every worker in one process: shipper, processors and both sinks.

    On the embedded log, a worker that is running already keeps its place, and its twin here
    stands by. On Kafka they share the partitions.
    """
    from ticktrace_cli.workers import serving

    store = serving.StoreOptions(files, roll, retention, summary_retention)
    options = serving.PipelineOptions(grace, window, max_halves, store)
    if drain:
        serving.drain(settings, options)
    else:
        sink = partial(wiring.prometheus_sink, settings)
        live_workers = with_auto_capture(settings, sink, captures_per_hour if auto_capture else 0)
        serving.serve(settings, options, live_workers, metrics_host, metrics_port)
