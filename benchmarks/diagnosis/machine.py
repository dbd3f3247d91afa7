"""Checks that the machine has every mechanism, and makes the files that the jobs read."""

import mmap
import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.diagnosis.cgroups import CONTROLLERS, ControlGroup
from benchmarks.diagnosis.jobs import CORES, PAGE_BYTES, TABLE_BYTES
from benchmarks.diagnosis.network import network

_MAX_CONTAINERS = 4
_TIMED_FAULTS = 2000


class Unfit(Exception):
    """The machine lacks a privilege or a mechanism."""


@dataclass(frozen=True)
class Machine:
    """What all jobs share."""

    python: str  # one that has PyTorch
    cores: list[int]
    disk: str  # the device's numbers, as "254:0"
    samples: Path
    tables: list[Path]  # one for each container, since a page is charged to only one
    major_fault_seconds: float


@contextmanager
def prepared_machine(python, scratch):
    """Yields the machine, with its files in a temporary folder beneath `scratch`."""
    _check(python)
    disk = _disk_of(scratch)
    with tempfile.TemporaryDirectory(prefix="diagnosis-files-", dir=scratch) as folder:
        samples, *tables = (_write(Path(folder, f"{n}.bin")) for n in range(1 + _MAX_CONTAINERS))
        cores = sorted(os.sched_getaffinity(0))[:CORES]
        yield Machine(str(python), cores, disk, samples, tables, _time_major_fault(samples))


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _check(python):
    if not Path(python).exists():
        raise Unfit(f"{python} is missing: run `devtools/install pytorch`")
    if len(os.sched_getaffinity(0)) < CORES:
        raise Unfit(f"the jobs need {CORES} cores")
    for program in ("ip", "tc", "unshare", "nsenter"):
        if not shutil.which(program):
            raise Unfit(f"`{program}` is missing: install iproute2 and util-linux")
    for controller in CONTROLLERS:
        if not ControlGroup.own().is_writable(controller):
            raise Unfit(
                f"cannot make a `{controller}` control group: this needs root and cgroup v1"
            )
    try:
        with network(1) as trial:
            trial.limit(0, 1e6)
    except subprocess.CalledProcessError as error:
        raise Unfit("cannot limit a link: this needs namespaces, veth, bridge and tbf") from error


def _disk_of(folder):
    if not Path(folder).is_dir():
        raise Unfit(f"{folder} is not a folder: name another with --scratch")
    device = os.stat(folder).st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    if not block.exists():
        raise Unfit(f"{folder} is not on a block device: name another folder with --scratch")
    disk = block.parent if (block / "partition").exists() else block
    return (disk / "dev").read_text().strip()


def _write(path):
    with path.open("wb") as file:
        for _ in range(TABLE_BYTES // 2**20):
            file.write(os.urandom(2**20))
        file.flush()
        os.fsync(file.fileno())
    drop_from_cache(path)
    return path


def _time_major_fault(path):
    offsets = random.sample(range(0, TABLE_BYTES, PAGE_BYTES), _TIMED_FAULTS)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        pages.madvise(mmap.MADV_RANDOM)
        began_at = time.monotonic()
        for offset in offsets:
            pages[offset]
        seconds = time.monotonic() - began_at
    drop_from_cache(path)
    return seconds / _TIMED_FAULTS
