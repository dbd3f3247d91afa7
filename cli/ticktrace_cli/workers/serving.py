"""Several workers in one process: `ticktrace serve`, and `ticktrace sink traces`."""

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
    """Runs all workers until a signal, and then leaves a shipper to the running jobs."""
    store_writers = _store_writers(settings, options.files, options.roll_seconds, options.retention)
    workers = [
        *_before_the_sinks(settings, options),
        *store_writers,
        wiring.prometheus_sink(settings),
    ]
    run_until_stopped(workers, False, metrics_host, metrics_port)
    wiring.hand_over_rings(settings)


def write_store(
    settings: Settings,
    files: wiring.RollingFormat,
    roll_seconds: float,
    retention: str | None,
    *,
    drain: bool,
    metrics_host: str,
    metrics_port: int | None,
) -> None:
    """`ticktrace sink traces`: runs the workers that write the store."""
    workers = _store_writers(settings, files, roll_seconds, retention)
    if drain:
        _drain_in_turn(workers, metrics_host, metrics_port)
    else:
        run_until_stopped(workers, False, metrics_host, metrics_port)


def drain(settings: Settings, options: PipelineOptions) -> None:
    """Stores what waits for this store: each worker in turn catches up, on each of its logs."""
    for of_log in claiming.logs_to_drain(settings):
        sinks = _sinks(of_log, options.files, options.roll_seconds, options.retention)
        if not _drain_in_turn([*_before_the_sinks(of_log, options), *sinks]):
            return
    _drain_in_turn([wiring.concluder(settings)])


def _drain_in_turn(workers: list[Runnable], host: str = "", port: int | None = None) -> bool:
    """Returns False if a signal has stopped them."""
    return not any(run_until_stopped([worker], True, host, port) for worker in workers)


def _before_the_sinks(settings: Settings, options: PipelineOptions) -> list[Runnable]:
    return [
        wiring.shipper(settings),
        wiring.convert(settings),
        wiring.pair(settings, options.grace_seconds, options.window_seconds, options.max_halves),
        wiring.summarize(settings),
    ]


def _sinks(
    settings: Settings, files: wiring.RollingFormat, roll_seconds: float, retention: str | None
) -> list[Runnable]:
    trace_sink = wiring.trace_sink(settings, files, roll_seconds, retention)
    return [trace_sink, wiring.step_sink(settings, roll_seconds)]


def _store_writers(
    settings: Settings, files: wiring.RollingFormat, roll_seconds: float, retention: str | None
) -> list[Runnable]:
    sinks = _sinks(settings, files, roll_seconds, retention)
    return [*(claiming.ClaimingSink(settings, sink) for sink in sinks), wiring.concluder(settings)]
