"""Runs workers together: each on a thread of its own, with its own connection to the log."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from ticktrace_schemas.metrics import Sample
from ticktrace_transport.stats import WorkerStats


class Runnable(Protocol):
    """A worker: the shipper, a processor or a sink."""

    stats: WorkerStats

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Works until `stop` is set, or with `drain` until it has caught up; and then commits."""

    def samples(self) -> Iterator[Sample]:
        """Its metrics. It is called from another thread."""


class WorkerGroup:
    """Workers on threads. When one ends, for whatever reason, they all do."""

    def __init__(self, workers: Sequence[Runnable], drain: bool = False) -> None:
        self.workers = workers
        self.stop = threading.Event()
        self._errors: list[BaseException] = []
        self._threads = [
            threading.Thread(
                target=self._work, args=(worker, drain), name=worker.stats.stage_name, daemon=True
            )
            for worker in workers
        ]

    def start(self) -> None:
        """Starts each worker's thread."""
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        """Lets each worker commit, and raises the first error that any of them had."""
        self.stop.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def limit_retries(self, seconds: float) -> None:
        """Makes the workers fail once the log or the store has been away for this long."""
        for worker in self.workers:
            worker.stats.max_retry_seconds = seconds

    def samples(self) -> Iterable[Sample]:
        """The metrics of all workers."""
        return (sample for worker in self.workers for sample in worker.samples())

    def is_ready(self) -> bool:
        """Whether every worker reaches the log and the store."""
        return all(worker.stats.is_ready for worker in self.workers)

    def is_healthy(self) -> bool:
        """Whether every worker's loop is turning."""
        return not self._errors and all(worker.stats.is_healthy for worker in self.workers)

    def _work(self, worker: Runnable, drain: bool) -> None:
        try:
            worker.run(self.stop, drain)
        except BaseException as error:
            self._errors.append(error)
        finally:
            self.stop.set()


class StopSignals:
    """Notes the first SIGTERM or SIGINT, so that workers can commit. A second ends the process."""

    def __init__(self) -> None:
        self.received = False
        signal.signal(signal.SIGINT, self._handle)
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # as for a shipper under Slurm
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        self.received = True
        signal.signal(number, signal.SIG_DFL)
