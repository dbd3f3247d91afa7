"""A rank waits for a disk: for its data, or for pages of memory that were taken from it."""

from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion, percent
from ticktrace_analysis.wording import size

_MIN_FAULTS_PER_SECOND = 20
_FULL_SHARE = 0.9  # of the memory's limit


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
    read: Reading  # bytes in a second

    def advice(self) -> str:
        return (
            "Check the disk or the mount that it reads, and any limit on its I/O. Copy the data to"
            " a local disk, or read fewer and larger files."
        )

    def details(self) -> list[str]:
        return [
            f"It and its loader waited for storage for {percent(self.wait.value)} of the"
            f" time{self.wait.beside_usual(percent)}, and read {size(self.read.value)} a second."
        ]

    def evidence(self) -> dict[str, Any]:
        read = {"disk_read_bytes_per_second": round(self.read.value)}
        return self.wait.evidence("disk_wait_share") | read


def memory_pressure(suspicion: Suspicion) -> ShortOfMemory | None:
    """A file that is mapped faults too, so the memory also has to be full or under pressure."""
    faults = suspicion.read(lambda usage: usage.per_second("major_faults", "workers_major_faults"))
    if not faults.excess >= max(_MIN_FAULTS_PER_SECOND, faults.usual):
        return None
    used_bytes = suspicion.read(lambda usage: usage.level("memory_used_bytes")).value
    limit_bytes = suspicion.read(lambda usage: usage.level("memory_limit_bytes")).value
    pressure = suspicion.read(lambda usage: usage.share("memory_pressure_ns"))
    is_full = 0 < _FULL_SHARE * limit_bytes <= used_bytes
    if not (is_full or suspicion.accounts_for(pressure.value)):
        return None
    return ShortOfMemory(faults, used_bytes, limit_bytes)


def slow_disk(suspicion: Suspicion) -> SlowDisk | None:
    """Workers always wait for some reads, so they have to do that for longer than they compute."""
    names = ("disk_wait_ns", "workers_disk_wait_ns") if suspicion.is_in_data else ("disk_wait_ns",)
    wait = suspicion.read(lambda usage: usage.share(*names))
    if not suspicion.accounts_for(wait.excess):
        return None
    computing = suspicion.read(lambda usage: usage.share("workers_cpu_ns"))
    if suspicion.is_in_data and wait.value < computing.value:
        return None
    read = suspicion.read(
        lambda usage: usage.per_second("disk_read_bytes", "workers_disk_read_bytes")
    )
    return SlowDisk(wait, read)
