"""Tells a worker that goes through the store's jobs which of them to look at next."""

import math
import random
import time
from collections.abc import Iterator

from ticktrace_store import catalogue, layout
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder

_RELIST_SECONDS = 300  # for jobs that have come without a change mark
_MAX_ROUTINE_SECONDS = 2  # of a pass, after which the jobs that have changed come first again


class Agenda:
    """Each job is due when it has changed; and, if there is a period, at first and once in each."""

    def __init__(self, files: StoreFiles, period_seconds: float | None) -> None:
        self.is_behind = False  # whether the last pass has left jobs that are due
        self._files = files
        self._period_seconds = period_seconds
        self._listed: set[str] = set()
        self._relist_at = 0.0
        # These two are by job.
        self._revisions: dict[str, str] = {}  # when it was last due, or first seen
        self._due_at: dict[str, float] = {}

    def due(self, is_last_pass: bool) -> Iterator[JobFolder]:
        """Yields the jobs for one pass, in any order, so that replicas share the work."""
        if self._period_seconds and time.monotonic() >= self._relist_at:
            self._listed = catalogue.job_folders(self._files, layout.JOB_PARENTS)
            self._relist_at = time.monotonic() + _RELIST_SECONDS
        known = catalogue.load(self._files)
        revisions = dict.fromkeys(self._listed, "") | known.revisions()
        if not self._revisions:
            self._revisions = revisions | dict.fromkeys(known.marks, "")
        self._revisions = {job: self._revisions.get(job, "") for job in revisions}
        first_due_at = 0.0 if self._period_seconds else math.inf
        self._due_at = {job: self._due_at.get(job, first_due_at) for job in revisions}

        now = time.monotonic()
        changed = {job for job in revisions if revisions[job] != self._revisions[job]}
        routine = [job for job, due_at in self._due_at.items() if due_at <= now]
        for job in random.sample(list(changed), len(changed)):
            yield self._take(job, revisions[job])
        self.is_behind = False
        deadline = time.monotonic() + _MAX_ROUTINE_SECONDS
        for job in random.sample(routine, len(routine)):
            if not is_last_pass and time.monotonic() > deadline:
                self.is_behind = True
                return
            if job not in changed:
                yield self._take(job, revisions[job])

    def bring_forward(self, job: JobFolder, seconds: float) -> None:
        """Makes a job due again within this time, even if it does not change."""
        self._due_at[job] = min(self._due_at.get(job, math.inf), time.monotonic() + seconds)

    def _take(self, job: str, revision: str) -> JobFolder:
        self._revisions[job] = revision
        self._due_at[job] = time.monotonic() + (self._period_seconds or math.inf)
        return JobFolder(job)
