"""Removes all that the store has of a job."""

from ticktrace_store import catalogue, layout, trace_orders
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder, Table

_LEFTOVER_SECONDS = 3600
_DERIVED_PARENTS = (Table.STEPS, Table.EVIDENCE, "incidents", "heads")
_PARENTS = (*layout.JOB_PARENTS, "claims")  # The last release's sinks have left claims.


def measure(files: StoreFiles, job: str) -> tuple[int, int]:
    """Returns how many files a job has, and how many bytes."""
    infos = [info for folder in _folders(job) for info in files.list_files(folder).values()]
    return len(infos), sum(info.size for info in infos)


def delete(files: StoreFiles, job: str) -> None:
    """Removes a job. If it is interrupted, a second call removes the rest."""
    folder = JobFolder(layout.job_folder(job))
    catalogue.mark_changed(files, folder)
    for order in trace_orders.list_orders(files):
        if order.job == folder:
            files.remove(order.path)
    # A worker that was at the job may write another file meanwhile.
    while True:
        for path in _folders(job):
            files.remove_folder(path)
        if measure(files, job) == (0, 0):
            break
    catalogue.update(files, [folder], lambda job: [])


def remove_leftovers(files: StoreFiles, job: str, now_seconds: float) -> bool:
    """Removes what a worker has written of a job after its deletion. Returns whether that is all.

    A new job's summaries may also come before its events, so they get some time.
    """
    if any(map(files.exists, (layout.data_folder(job), layout.streams_folder(job)))):
        return False
    infos = [info for folder in _folders(job) for info in files.list_files(folder).values()]
    if any(info.written_seconds > now_seconds - _LEFTOVER_SECONDS for info in infos):
        return False
    for parent in _DERIVED_PARENTS:
        files.remove_folder(f"{parent}/{layout.job_folder(job)}")
    return True


def _folders(job: str) -> list[str]:
    return [f"{parent}/{layout.job_folder(job)}" for parent in _PARENTS]
