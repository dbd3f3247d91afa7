"""Runs workers: each on a thread of its own, with its own connection to the log."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

from ticktrace_cli import console
from ticktrace_schemas.metrics import Sample
from ticktrace_transport.stats import Stats

_DRAIN_PATIENCE_SECONDS, _START_SECONDS = 30, 3


class PortTaken(OSError):
    """Or the address is not this host's."""


class Runnable(Protocol):
    stats: Stats

    def run(self, stop: threading.Event, drain: bool = False) -> None: ...

    def samples(self) -> Iterator[Sample]: ...


class WorkerGroup:
    """When one worker ends, for whatever reason, they all do."""

    def __init__(self, workers: Sequence[Runnable], drain: bool = False) -> None:
        self.workers, self.stop = workers, threading.Event()
        self._errors: list[BaseException] = []
        self._threads = [
            threading.Thread(target=self._work, args=(w, drain), name=w.stats.stage, daemon=True)
            for w in workers
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        """Lets each worker commit, and raises the first error that any of them had."""
        self.stop.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def limit_patience(self, seconds: float) -> None:
        for worker in self.workers:
            worker.stats.patience_seconds = seconds

    def samples(self) -> Iterable[Sample]:
        return (sample for worker in self.workers for sample in worker.samples())

    def ready(self) -> bool:
        return all(worker.stats.ready for worker in self.workers)

    def healthy(self) -> bool:
        return not self._errors and all(worker.stats.healthy for worker in self.workers)

    def _work(self, worker: Runnable, drain: bool) -> None:
        try:
            worker.run(self.stop, drain)
        except BaseException as error:
            self._errors.append(error)
        finally:
            self.stop.set()


class StopSignals:
    """SIGTERM and SIGINT let the workers commit first; a second one does not."""

    def __init__(self) -> None:
        self.have_come = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._take)

    def _take(self, number: int, frame: object) -> None:
        self.have_come = True
        signal.signal(number, signal.SIG_DFL)


def run_until_stopped(
    workers: Sequence[Runnable],
    drain: bool,
    host: str = "",
    port: int | None = None,
    signals: StopSignals | None = None,
) -> bool:
    """True if a signal has stopped them."""
    crew, signals = WorkerGroup(workers, drain), signals or StopSignals()
    if drain:
        crew.limit_patience(_DRAIN_PATIENCE_SECONDS)
    crew.start()
    with ExitStack() as stack:
        try:
            if port is not None:
                from ticktrace_cli.workers.metrics_server import listening

                # Whoever waits for the port may then start a job, and expects it counted whole.
                deadline = time.monotonic() + _START_SECONDS
                while not crew.ready() and time.monotonic() < deadline and not crew.stop.wait(0.02):
                    pass
                checks = {"/healthz": crew.healthy, "/readyz": crew.ready}
                port = stack.enter_context(listening(host, port, crew.samples, checks))
                console.say(f"metrics at http://{host}:{port}/metrics")
            while not signals.have_come and not crew.stop.wait(0.1):
                pass
        finally:
            crew.finish()
    return signals.have_come
