"""`ticktrace compact`: one pass of the concluder and of the upkeep."""

from collections.abc import Callable, Iterator

from ticktrace_cli import console
from ticktrace_cli.store.concluding import ConcludingWorker
from ticktrace_cli.store.upkeep import UpkeepWorker
from ticktrace_schemas import metrics
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings
from ticktrace_store import catalogue, layout
from ticktrace_store.layout import JobFolder


def compact(
    settings: Settings, job: str | None, retention: str | None, summary_retention: str | None
) -> None:
    """Raises RetryLater at the end if the work on some job has failed."""
    upkeep = UpkeepWorker(settings, retention, summary_retention, merges_all=True)
    jobs = _jobs(settings, job)
    if jobs:
        settings.open_store().check()
    # Summaries are made before the events that they stand for can expire.
    workers = {"Summing up": ConcludingWorker(settings), "Merging": upkeep}
    for label, worker in workers.items():
        with console.progress(label) as progress:
            worker.visit(_counted(jobs, progress), False, lambda: None)

    counts = upkeep.upkeep.counts
    console.print_line(
        f"Compacted {settings.store}; jobs: {len(jobs):,}, files merged:"
        f" {counts[metrics.FILES_MERGED]:,}, files expired: {counts[metrics.FILES_EXPIRED]:,}"
    )
    if any(worker.failures for worker in workers.values()):
        raise RetryLater("some jobs are left as they were; the lines above say why")


def _jobs(settings: Settings, job: str | None) -> list[JobFolder]:
    files = settings.open_store()
    folders = catalogue.job_folders(files, layout.JOB_PARENTS)
    if job is None:
        return sorted(map(JobFolder, folders | catalogue.load(files).revisions().keys()))
    folder = layout.job_folder(notation.job_name(job))
    if folder not in folders:
        raise BadInput(f"there is no job {job!r} in {settings.store}; `ticktrace jobs` lists them")
    return [JobFolder(folder)]


def _counted(jobs: list[JobFolder], progress: Callable[[int, int], None]) -> Iterator[JobFolder]:
    for done, job in enumerate(jobs):
        progress(done, len(jobs))
        yield job
