"""`ticktrace serve`: every worker in one process."""

from dataclasses import dataclass

from ticktrace_cli.workers import claiming, wiring
from ticktrace_cli.workers.group import Runnable
from ticktrace_cli.workers.supervising import run_until_stopped
from ticktrace_settings.settings import Settings


@dataclass(frozen=True)
class PipelineOptions:
    """The flags of `pair` and of the trace sink."""

    grace_seconds: float
    window_seconds: float
    max_halves: int
    files: wiring.RollingFormat
    roll_seconds: float
    retention: str | None


def serve(
    settings: Settings, options: PipelineOptions, metrics_host: str, metrics_port: int | None
) -> None:
    """Runs all five workers until a signal, and then leaves a shipper to the running jobs."""
    *upstream, trace_sink = _from_rings_to_store(settings, options)
    sinks = [claiming.ClaimingSink(settings, trace_sink), wiring.prometheus_sink(settings)]
    run_until_stopped([*upstream, *sinks], False, metrics_host, metrics_port)
    wiring.hand_over_rings(settings)


def drain(settings: Settings, options: PipelineOptions) -> None:
    """Stores what waits for this store: each worker in turn catches up, on each of its logs."""
    for of_log in claiming.logs_to_drain(settings):
        for worker in _from_rings_to_store(of_log, options):
            was_signalled = run_until_stopped([worker], drain=True)
            if was_signalled:
                return


def _from_rings_to_store(settings: Settings, options: PipelineOptions) -> list[Runnable]:
    return [
        wiring.shipper(settings),
        wiring.convert(settings),
        wiring.pair(settings, options.grace_seconds, options.window_seconds, options.max_halves),
        wiring.trace_sink(settings, options.files, options.roll_seconds, options.retention),
    ]
