"""A rank waits for a disk: for its data, or for pages of memory that were taken from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion, percent
from ticktrace_analysis.wording import name_ranks, size

_MIN_FAULTS_PER_SECOND = 20
_FULL_SHARE = 0.9  # of the memory's limit
_MIN_WAIT_NS = 1.2e9  # One or two samples find a healthy rank in a read by chance.
_MOSTLY = 0.5  # of the time
_MIN_WAIT_OF_FELLOW = 0.75  # of the culprits' wait


@dataclass(frozen=True)
class ShortOfMemory:
    """It has to read back pages that the kernel has reclaimed."""

    cause = Cause.MEMORY_PRESSURE

    faults: Reading  # in a second
    used_bytes: float
    limit_bytes: float

    def advice(self) -> str:
        return (
            "Raise its memory limit, or use less: fewer loader workers, a lower `prefetch_factor`,"
            " smaller caches. Look for other processes that have taken the memory."
        )

    def details(self) -> list[str]:
        faults = self.faults
        return [
            f"It had {faults.value:,.0f} major page faults a"
            f" second{faults.beside_usual('{:,.0f}'.format)}.",
            f"Of {size(self.limit_bytes)} of memory, {size(self.used_bytes)} cannot be reclaimed.",
        ]

    def evidence(self) -> dict[str, Any]:
        return self.faults.evidence("major_faults_per_second") | {
            "memory_used_bytes": round(self.used_bytes),
            "memory_limit_bytes": round(self.limit_bytes),
        }


@dataclass(frozen=True)
class SlowDisk:
    """It, or its loader's workers, wait for storage."""

    cause = Cause.DISK_IO

    wait: Reading  # as a share of the time
    is_of_host: bool  # The wait is that of any task of its host, or of its control group.
    read: Reading  # bytes in a second
    fellows: list[int]  # other ranks whose storage is as slow

    def advice(self) -> str:
        return (
            "Check the disk or the mount that it reads, and any limit on its I/O. Copy the data to"
            " a local disk, or read fewer and larger files."
        )

    def details(self) -> list[str]:
        wait = self.wait
        share = f"{percent(wait.value)} of the time{wait.beside_usual(percent)}"
        if self.is_of_host:
            waited = f"Some task of its host or container waited for storage for {share}."
        elif wait.value > 1:
            waited = f"On average {wait.value:.1f} of its loader's workers waited for storage."
        else:
            waited = f"It or its loader waited for storage for {share}."
        details = [waited, f"It read {size(self.read.value)} a second."]
        if self.fellows:
            details.append(f"Storage is as slow for {name_ranks(self.fellows)}.")
        return details

    def evidence(self) -> dict[str, Any]:
        read = {"disk_read_bytes_per_second": round(self.read.value)}
        return self.wait.evidence("disk_wait_share") | read


def memory_pressure(suspicion: Suspicion) -> ShortOfMemory | None:
    """A file that is mapped faults too, so the pages have to be ones that were taken from it."""
    faults = suspicion.read(lambda usage: usage.per_second("major_faults", "workers_major_faults"))
    if not faults.excess >= max(_MIN_FAULTS_PER_SECOND, faults.usual):
        return None
    used_bytes = suspicion.read(lambda usage: usage.level("memory_used_bytes")).value
    limit_bytes = suspicion.read(lambda usage: usage.level("memory_limit_bytes")).value
    pressure = suspicion.read(lambda usage: usage.share("memory_pressure_ns"))
    is_full = 0 < _FULL_SHARE * limit_bytes <= used_bytes
    refaults = suspicion.read(lambda usage: usage.per_second("refaults"))
    # A loader that reads more data than any memory holds refaults in every epoch.
    is_thrashing = refaults.excess >= faults.excess / 2 and not suspicion.is_in_data
    if not (is_full or is_thrashing or suspicion.accounts_for(pressure.value)):
        return None
    return ShortOfMemory(faults, used_bytes, limit_bytes)


def slow_disk(suspicion: Suspicion) -> SlowDisk | None:
    """Waits are seen only in the moment of a sample. Where those are too few, pressure tells."""
    read = suspicion.read(
        lambda usage: usage.per_second("disk_read_bytes", "workers_disk_read_bytes")
    )
    wait = _sampled_wait(suspicion)
    if wait:
        return SlowDisk(wait, False, read, _fellows(suspicion))
    sampled_ns = suspicion.read(lambda usage: usage.sampled_ns).value
    could_be_missed = suspicion.lost_share * sampled_ns < 2 * _MIN_WAIT_NS
    pressure = suspicion.read(lambda usage: usage.share("io_pressure_ns"))
    is_reading = suspicion.is_in_data and read.value > 0
    if could_be_missed and is_reading and suspicion.accounts_for(pressure.value):
        return SlowDisk(pressure, True, read, [])
    return None


def _fellows(suspicion: Suspicion) -> list[int]:
    """Of several loaders that are equally slow, the job waits for only one at a time."""
    if not (suspicion.has_culprit and suspicion.is_in_data):
        return []
    waits = np.nan_to_num(suspicion.during.share("disk_wait_ns", "workers_disk_wait_ns"))
    is_alike = waits >= max(_MIN_WAIT_OF_FELLOW * np.median(waits[suspicion.suspects]), _MOSTLY)
    is_alike[suspicion.suspects] = False
    return list(suspicion.job.times.ranks[is_alike].tolist())


def _sampled_wait(suspicion: Suspicion) -> Reading | None:
    """Workers always wait for some reads, so they have to do that for longer than they compute.

    They may have been as slow before, or on the peers, while batches were left in their queue.
    """
    takes_batches = suspicion.phase in ("data", "evaluation")
    names = ("disk_wait_ns", "workers_disk_wait_ns") if takes_batches else ("disk_wait_ns",)
    if not suspicion.read(lambda usage: usage.total(*names)).value >= _MIN_WAIT_NS:
        return None
    wait = suspicion.read(lambda usage: usage.share(*names))
    if not takes_batches:
        return wait if suspicion.accounts_for(wait.excess) else None
    computing = suspicion.read(lambda usage: usage.share("workers_cpu_ns"))
    is_enough = suspicion.accounts_for(wait.excess) or wait.value >= _MOSTLY
    return wait if is_enough and wait.value >= computing.value else None
