from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import Runnable, run_until_stopped
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings, with_settings


@with_settings
def serve(
    settings: Settings,
    metrics_port: wiring.Port = wiring.METRICS_PORT,
    metrics_host: wiring.Host = wiring.METRICS_HOST,
    files: wiring.Files = wiring.RollingFormat.CHROME,
    roll: wiring.Roll = wiring.ROLL_SECONDS,
    retention: wiring.Retention = None,
    grace: wiring.Grace = wiring.GRACE_SECONDS,
    window: wiring.Window = wiring.WINDOW_SECONDS,
    max_halves: wiring.MaxHalves = wiring.MAX_HALVES,
    drain: wiring.Drain = False,
) -> None:
    """Run every worker in one process: shipper, processors and both sinks.

    On the embedded log, a worker that is running already keeps its place, and its twin here
    stands by. On Kafka they share the partitions.
    """

    def to_the_store(own: Settings) -> list[Runnable]:
        return [
            wiring.shipper(own),
            wiring.convert(own),
            wiring.pair(own, grace, window, max_halves),
            wiring.trace_sink(own, files, roll, retention),
        ]

    if not drain:
        *before, sink = to_the_store(settings)
        workers = [
            *before,
            log_choice.ClaimingSink(settings, sink),
            wiring.prometheus_sink(settings),
        ]
        run_until_stopped(workers, False, metrics_host, metrics_port)
        wiring.hand_over_rings(settings)
        return
    for own in log_choice.to_drain(settings):
        for worker in to_the_store(own):
            if run_until_stopped([worker], drain=True):
                return
