"""Removes all that the store has of a job."""

from ticktrace_store import catalogue, layout, trace_orders
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder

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


def _folders(job: str) -> list[str]:
    return [f"{parent}/{layout.job_folder(job)}" for parent in _PARENTS]
