"""Runs workers as a process's main work, with their metrics, until a signal or their end."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from ticktrace_cli import console
from ticktrace_cli.workers.group import Runnable, StopSignals, WorkerGroup

_DRAIN_RETRY_SECONDS = 30
_MAX_START_SECONDS = 3


class PortTaken(OSError):
    """The metrics port is in use, or the address is not this host's."""


def run_until_stopped(
    workers: Sequence[Runnable],
    drain: bool,
    metrics_host: str = "",
    metrics_port: int | None = None,
    signals: StopSignals | None = None,
) -> bool:
    """Returns True if a signal has stopped the workers. Without a port it serves no metrics."""
    group = WorkerGroup(workers, drain)
    signals = signals or StopSignals()
    if drain:
        group.limit_retries(_DRAIN_RETRY_SECONDS)
    group.start()
    with ExitStack() as stack:
        try:
            if metrics_port is not None:
                _serve_metrics(stack, group, metrics_host, metrics_port)
            while not signals.received and not group.stop.wait(0.1):
                pass
        finally:
            group.finish()
    return signals.received


def _serve_metrics(stack: ExitStack, group: WorkerGroup, host: str, port: int) -> None:
    from ticktrace_cli.workers.metrics_server import listening

    # Whoever waits for the port may then start a job, and expects it counted whole.
    deadline = time.monotonic() + _MAX_START_SECONDS
    while not group.is_ready() and time.monotonic() < deadline and not group.stop.wait(0.02):
        pass
    checks = {"/healthz": group.is_healthy, "/readyz": group.is_ready}
    try:
        port = stack.enter_context(listening(host, port, group.samples, checks))
    except OSError as error:
        cause = f"cannot listen on {host}:{port}: {error.strerror}; choose another --metrics-port"
        raise PortTaken(cause) from None
    console.say(f"metrics at http://{host}:{port}/metrics")
