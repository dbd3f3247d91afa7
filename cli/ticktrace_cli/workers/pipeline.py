"""The pipeline as `run` and `import` see it: started where missing, flushed at the end."""

import ctypes
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

from ticktrace_cli import console
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import WorkerGroup
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport.flush import flush_and_wait, send_flush
from ticktrace_transport.log import Checkpoint
from ticktrace_transport.worker import Worker

_PATIENCE_SECONDS = 5
_FRUGAL_HALVES, _FRUGAL_FILE_BYTES, _FRUGAL_EVENTS = 30_000, 16_000_000, 25_000
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # of glibc's mallopt


class Pipeline:
    """On the embedded log its workers stand by behind any that are running already."""

    def __init__(
        self, settings: Settings, files: wiring.RollingFormat, is_frugal: bool = False
    ) -> None:
        """Frugal workers hold less, for an import: it sends a flow's halves together, and fast."""
        self._settings, self._crew = settings, WorkerGroup([])
        if settings.brokers:
            settings.security.client_settings()  # A wrong file is named now, not after the job.
        elif is_frugal:
            self._crew = WorkerGroup([*_frugal_workers(settings, files)])
        else:
            sink = wiring.trace_sink(settings, files)
            self._crew = WorkerGroup([wiring.convert(settings), wiring.pair(settings), sink])
        self._crew.start()

    def flush(
        self,
        jobs: Collection[str],
        wait: bool,
        timeout: float = math.inf,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        """With `wait`, returns when all that the log has of these jobs is in the store.

        `on_progress` is called whenever the trace sink is seen to have read further.
        """
        self._crew.limit_patience(_PATIENCE_SECONDS)
        deadline = time.monotonic() + timeout
        places: list[Checkpoint] = []

        def keep_waiting() -> bool:
            if on_progress and not self._settings.brokers:
                before = places.copy()
                places[:] = log.checkpoints("traces", Topic.TIMELINE)
                if places != before:
                    on_progress()
            return not self._crew.stop.is_set() and time.monotonic() < deadline

        with closing(self._settings.open_log()) as log:
            if not wait:
                for job in jobs:
                    send_flush(log, job)
                return
            with console.progress("Storing"):
                stored = flush_and_wait(log, jobs, keep_waiting)
        if not stored:
            self.close()  # A worker's own error says more.
            raise RetryLater(
                f"the events are in the log, but not in the store after {timeout:g} s;"
                " are the workers running (`ticktrace serve`)?"
            )

    def close(self) -> None:
        self._crew.finish()


def _frugal_workers(settings: Settings, files: wiring.RollingFormat) -> Iterator[Worker]:
    """All threads and Arrow share one heap, and large blocks go back to the system at once."""
    import pyarrow as pa

    pa.set_memory_pool(pa.system_memory_pool())
    with suppress(AttributeError):
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_ARENA_MAX, 1)
        set_option(_M_MMAP_THRESHOLD, 1 << 20)
    for worker in (
        wiring.convert(settings),
        wiring.pair(settings, max_halves=_FRUGAL_HALVES),
        wiring.trace_sink(settings, files, roll_bytes=_FRUGAL_FILE_BYTES),
    ):
        worker.events_at_once = _FRUGAL_EVENTS
        yield worker
