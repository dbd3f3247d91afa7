"""Removes what is older than the retention. Any number of sinks may do so at once."""

import logging
import time

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_store import heartbeats, incidents, layout
from ticktrace_store.chain import FileChain
from ticktrace_store.files import FileGone, StoreFiles
from ticktrace_store.inventory import job_folders
from ticktrace_store.layout import JobFolder, Table

_PASSES_PER_RETENTION = 10
_MIN_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 3600.0


class Retention:
    """Expires the store's files after `seconds`, in regular passes over all its jobs."""

    def __init__(self, files: StoreFiles, seconds: float) -> None:
        self.expired_files = 0  # how many data and trace files have expired so far
        self._files = files
        self._retention_seconds = seconds
        self._pending_jobs: list[JobFolder] = []
        self._cutoff_seconds = 0.0  # in Unix time, by the store's clock
        self._next_pass_at = 0.0  # on the monotonic clock

    def advance(self) -> None:
        """Does a little of the work: expires one job, or starts a pass if one is due.

        A failure is logged, and what has failed is tried again in the next pass.
        """
        try:
            if self._pending_jobs:
                self._expire_job(self._pending_jobs.pop())
            elif time.monotonic() >= self._next_pass_at:
                self._start_pass()
        except FileGone:
            pass  # Another sink is at the same job.
        except (RetryLater, BadInput) as error:
            logging.getLogger("ticktrace").warning("retention: %s", error)

    def finish_pass(self) -> None:
        """Runs the pass that is under way or due to its end."""
        self.advance()
        while self._pending_jobs:
            self.advance()

    def _start_pass(self) -> None:
        pause_seconds = self._retention_seconds / _PASSES_PER_RETENTION
        pause_seconds = min(max(pause_seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        self._next_pass_at = time.monotonic() + pause_seconds
        self._cutoff_seconds = self._files.now() - self._retention_seconds
        self._pending_jobs = job_folders(self._files)

    def _expire_job(self, job: JobFolder) -> None:
        for table in Table:
            old_numbers: dict[int, set[int]] = {}  # by partition
            for file in layout.parse_data_files(self._old_names(layout.data_folder(job, table))):
                old_numbers.setdefault(file.partition, set()).add(file.number)
            for partition, numbers in old_numbers.items():
                expired = FileChain(self._files, job, partition, table=table).expire(numbers)
                self.expired_files += expired

        traces_folder = layout.traces_folder(job)
        for name in self._old_names(traces_folder):
            if layout.is_trace_file(name):
                self._files.remove(f"{traces_folder}/{name}")
                self.expired_files += 1

        expired_streams = heartbeats.expire(self._files, job, round(self._cutoff_seconds * 1e9))
        if not self._files.list_names(layout.streams_folder(job)):
            incidents.remove(self._files, job, self._old_names(layout.incidents_folder(job)))
        if expired_streams:
            incidents.update(self._files, job, lambda kept: kept.without(expired_streams))

    def _old_names(self, folder: str) -> list[str]:
        modified_times = self._files.modified_times(folder)
        return [name for name, seconds in modified_times.items() if seconds < self._cutoff_seconds]
