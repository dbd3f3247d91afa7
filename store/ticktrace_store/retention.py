"""Removes what is older than the retention. Any number of sinks may do so at once."""

import logging
import time

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_store import heartbeats, layout
from ticktrace_store.chain import Chain
from ticktrace_store.files import Files, Gone
from ticktrace_store.inventory import job_folders
from ticktrace_store.layout import JobFolder

_PASSES_PER_RETENTION, _PAUSE_SECONDS = 10, (1.0, 3600.0)


class Retention:
    def __init__(self, files: Files, seconds: float) -> None:
        self.removed = 0
        self._files, self._seconds = files, seconds
        self._jobs: list[JobFolder] = []
        self._before = self._pass_at = 0.0

    def advance(self) -> None:
        """One job at a call, if a pass is due. A failure waits for the next pass."""
        try:
            if self._jobs:
                self._expire(self._jobs.pop())
            elif time.monotonic() >= self._pass_at:
                least, most = _PAUSE_SECONDS
                pause = min(max(self._seconds / _PASSES_PER_RETENTION, least), most)
                self._pass_at = time.monotonic() + pause
                self._before = self._files.now() - self._seconds
                self._jobs = job_folders(self._files)
        except Gone:
            pass  # Another sink is at the same job.
        except (RetryLater, BadInput) as error:
            logging.getLogger("ticktrace").warning("retention: %s", error)

    def finish_pass(self) -> None:
        self.advance()
        while self._jobs:
            self.advance()

    def _expire(self, job: JobFolder) -> None:
        files = self._files
        ages = files.modified(layout.events_folder(job))
        old = layout.data_files([name for name, at in ages.items() if at < self._before])
        for partition in dict(old):
            numbers = {number for own, number in old if own == partition}
            self.removed += Chain(files, job, partition).expire(numbers)
        for name, at in files.modified(layout.traces_folder(job)).items():
            if at < self._before and layout.is_trace_file(name):
                files.remove(f"{layout.traces_folder(job)}/{name}")
                self.removed += 1
        heartbeats.expire(files, job, round(self._before * 1e9))
