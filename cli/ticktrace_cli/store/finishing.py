"""What `run` and `import` do with their jobs once those are stored, where no sink would."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ticktrace_cli.store.concluding import ConcludingWorker
from ticktrace_cli.store.upkeep import UpkeepWorker
from ticktrace_cli.store.visiting import StopVisit
from ticktrace_query._job_rows import update_catalogue
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings.settings import Settings
from ticktrace_store import catalogue, layout
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder
from ticktrace_transport.stats import logger

# A job's allocation is held meanwhile.
_MAX_MERGING_SECONDS = 3
_MAX_CATALOGUING_SECONDS = 1
_JOBS_AT_ONCE = 50


def finish_jobs(
    settings: Settings, names: Collection[str], merges: bool, on_progress: Callable[[], None]
) -> None:
    """Concludes and catalogues these jobs. The log has nothing more of them.

    A failure is logged: the events are safe, and `ticktrace compact` does the rest.
    """
    jobs = [JobFolder(layout.job_folder(name)) for name in names]
    ConcludingWorker(settings).visit(jobs, True, on_progress)
    deadline = time.monotonic() + _MAX_MERGING_SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            raise StopVisit

    files = settings.open_store()
    try:
        if merges:
            with suppress(StopVisit):
                UpkeepWorker(settings).visit(jobs, True, check)
        _catalogue_some(files, jobs)
    except (BadInput, RetryLater) as error:
        logger.warning("upkeep: %s", error)


def _catalogue_some(files: StoreFiles, own_jobs: list[JobFolder]) -> None:
    """Takes in its own jobs, and then for a moment those of an earlier release."""
    known = catalogue.load(files)
    jobs = [job for job in own_jobs if job in known.marks]
    jobs += map(JobFolder, catalogue.job_folders(files) - known.revisions().keys())
    deadline = time.monotonic() + _MAX_CATALOGUING_SECONDS
    while jobs and time.monotonic() < deadline:
        update_catalogue(files, jobs[:_JOBS_AT_ONCE])
        del jobs[:_JOBS_AT_ONCE]
