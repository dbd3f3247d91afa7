"""The pipeline as `run` and `import` see it: started where missing, flushed at the end."""

import time
from collections.abc import Collection
from contextlib import closing

from ticktrace_cli import console, wiring
from ticktrace_cli.settings import Settings
from ticktrace_cli.workers import Crew
from ticktrace_schemas.errors import RetryLater
from ticktrace_transport.flush import flush_and_wait, send_flush

_PATIENCE_SECONDS = 5
_FRUGAL = 30_000, 16_000_000  # halves, and bytes of one data file


class Pipeline:
    """On the embedded log its workers stand by behind any that are running already."""

    def __init__(
        self, settings: Settings, files: wiring.TraceFiles, is_frugal: bool = False
    ) -> None:
        """Frugal workers hold less, for an import: it sends a flow's halves together, and fast."""
        self._settings, self._crew = settings, Crew([])
        if settings.brokers:
            settings.security.client_settings()  # A wrong file is named now, not after the job.
        else:
            halves, size = _FRUGAL if is_frugal else (wiring.MAX_HALVES, wiring.ROLL_BYTES)
            workers = wiring.convert(settings), wiring.pair(settings, max_halves=halves)
            self._crew = Crew([*workers, wiring.trace_sink(settings, files, roll_bytes=size)])
        self._crew.start()

    def flush(self, jobs: Collection[str], wait: bool, timeout: float) -> None:
        """With `wait`, returns when all that the log has of these jobs is in the store."""
        self._crew.limit_patience(_PATIENCE_SECONDS)
        deadline = time.monotonic() + timeout

        def keep_waiting() -> bool:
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
