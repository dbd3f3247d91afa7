"""The ring folder: where it is, who may use it, and the one shipper that serves it."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import time
import zlib

DEFAULT_DIR = "ticktrace-data"
DEFAULT_PREFIX = "ticktrace"
SHIPPER_LOCK, SHIPPER_STARTING, SHIPPER_LOG = "shipper.lock", "shipper.starting", "shipper.log"
SHIPPER_OUTAGE = "shipper.outage"
LAUNCHER_PYTHON = "_TICKTRACE_PYTHON"  # `run` has the command, which the job's Python may lack.
_START_SECONDS = 10
# The shell exits at once, so the job has no child to wait for or to be signalled about. What it
# leaves behind starts the shipper again whenever a signal has killed it, a hundred times at most.
_KEEPER = '(n=0; while "$@"; [ $? -gt 128 ] && [ $((n += 1)) -lt 100 ]; do sleep 1; done) &'


def default_path(brokers: str, prefix: str, log_dir: str) -> str:
    """A folder for each user and log, so that no shipper takes events meant for another log."""
    return _private(_memory(), f"{brokers or os.path.realpath(log_dir)}/{prefix}")


def default_spool(ring_folder: str) -> str:
    """On this host's disk, and the same for every shipper of the ring folder."""
    return _private("/var/tmp", ring_folder)


def local_log_homes(data_dir: str) -> list[str]:
    """For the embedded log of a data folder that hosts share. A host may have no disk."""
    key = f"log of {os.path.realpath(data_dir)}"
    return [_private("/var/tmp", key), _private(_memory(), key)]


def is_default(folder: str) -> bool:
    return folder[:-16] in (_private(_memory(), "")[:-16], default_spool("")[:-16])


def path_from_environment() -> str:
    get = os.environ.get
    return os.path.abspath(
        get("TICKTRACE_RING_DIR")
        or default_path(
            get("TICKTRACE_BROKERS", ""),
            get("TICKTRACE_TOPIC_PREFIX") or DEFAULT_PREFIX,
            get("TICKTRACE_LOG_DIR") or get("TICKTRACE_DIR") or DEFAULT_DIR,
        )
    )


def _memory() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"


def _private(parent: str, key: str) -> str:
    data = os.fsencode(key)
    return f"{parent}/ticktrace-{os.geteuid()}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def prepare(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if is_default(folder):  # Anyone could have made this name first.
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{folder} belongs to another user; choose another folder")


def create(folder: str, name: str, flags: int = 0) -> int:
    """Opens a file that is private to the user, or to those who could replace it anyway."""
    rights = os.stat(folder).st_mode
    mode = 0o660 if rights & stat.S_IWGRP else 0o600
    if rights & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:  # A pod's, but not /tmp.
        mode = 0o666
    fd = os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, mode)
    if os.fstat(fd).st_uid == os.geteuid():
        os.fchmod(fd, mode)
    return fd


def shipper_is_external() -> bool:
    return os.environ.get("TICKTRACE_SHIPPER") == "external"


def has_shipper(folder: str) -> bool:
    fd = create(folder, SHIPPER_LOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if another thread has just forked.
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def shipper_environment() -> dict[str, str]:
    """As it is now, with paths that hold when the program has changed its directory."""
    environment = dict(os.environ, TICKTRACE_DIR=os.environ.get("TICKTRACE_DIR") or DEFAULT_DIR)
    for name, value in environment.items():
        if value and name.startswith("TICKTRACE_") and name.endswith(("_DIR", "_FILE")):
            environment[name] = os.path.abspath(value)
    return environment


def ensure_shipper(folder: str, environment: dict[str, str]) -> None:
    """Starts a shipper unless one is running or on its way. Raises OSError if it cannot."""
    if has_shipper(folder):
        return
    command = _command()  # Before the claim, which would hold back a process that has the command.
    if not _claim_start(folder):
        return
    import subprocess
    from contextlib import suppress

    with suppress(FileNotFoundError):  # The new shipper may have other settings.
        os.unlink(os.path.join(folder, SHIPPER_OUTAGE))
    settings = {"TICKTRACE_RING_DIR": folder, "TICKTRACE_DISABLE": "1"}
    inherited = {k: v for k, v in environment.items() if k != "TICKTRACE_METRICS_PORT"}
    log = create(folder, SHIPPER_LOG, os.O_APPEND)
    try:
        # The new session and the closed descriptors keep the shipper from holding the job's pipes.
        subprocess.run(
            ["/bin/sh", "-c", _KEEPER, "sh", *command, "ship", "--exit-when-idle"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=inherited | settings,
            start_new_session=True,
            check=False,
        )
    finally:
        os.close(log)


def _claim_start(folder: str) -> bool:
    """Of the ranks that start together, one spawns the shipper, which removes the claim."""
    claim = os.path.join(folder, SHIPPER_STARTING)
    try:
        os.close(create(folder, SHIPPER_STARTING, os.O_EXCL))
    except FileExistsError:
        try:
            if abs(time.time() - os.stat(claim).st_mtime) < _START_SECONDS:
                return False
            os.utime(claim)
        except FileNotFoundError:
            return False
    return True


def _command() -> list[str]:
    from importlib.util import find_spec
    from shutil import which

    if sys.executable and find_spec("ticktrace_cli"):
        return [sys.executable, "-m", "ticktrace_cli"]
    if launcher := os.environ.get(LAUNCHER_PYTHON):
        return [launcher, "-m", "ticktrace_cli"]
    if program := which("ticktrace"):
        return [os.path.abspath(program)]
    raise FileNotFoundError("the ticktrace command is not installed")
