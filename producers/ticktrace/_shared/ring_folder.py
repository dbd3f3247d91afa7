"""The ring folder: where it is, who may use it, and the one shipper that serves it."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import time
import zlib

from ticktrace._shared import slurm_step

DEFAULT_DIR = "ticktrace-data"
DEFAULT_PREFIX = "ticktrace"

# The shipper's files in the ring folder.
SHIPPER_LOCK = "shipper.lock"  # locked for as long as a shipper runs
SHIPPER_STARTING = "shipper.starting"  # the claim of the process that is starting one
SHIPPER_LOG = "shipper.log"
SHIPPER_OUTAGE = "shipper.outage"

# `ticktrace run` names its own Python here, which has the command. The job's Python may lack it.
LAUNCHER_PYTHON_VARIABLE = "_TICKTRACE_PYTHON"

_CLAIM_EXPIRY_SECONDS = 10
_HASH_DIGITS = 16  # at the end of a default folder's name
# The shell exits at once, so the job has no child to wait for or to be signalled about. What it
# leaves behind starts the shipper again whenever a signal has killed it, a hundred times at most.
_RESTART_SCRIPT = '(n=0; while "$@"; [ $? -gt 128 ] && [ $((n += 1)) -lt 100 ]; do sleep 1; done) &'
# Slurm signals all of a step at once. The shipper has to stay, to tell how the trainers end.
_IGNORE_SIGNALS = "trap '' TERM USR1 USR2; "


def default_path(brokers: str, prefix: str, log_dir: str) -> str:
    """Return the default ring folder for a log.

    There is one for each user and log, so that no shipper takes events meant for another log.
    """
    log = brokers or os.path.realpath(log_dir)
    return _user_folder(_shared_memory(), f"{log}/{prefix}")


def default_spool(ring_folder: str) -> str:
    """Return the default spool, on this host's disk, for every shipper of a ring folder."""
    return _user_folder("/var/tmp", ring_folder)


def local_log_folders(data_dir: str) -> list[str]:
    """Return where this host may keep the embedded log of a data folder that hosts share.

    The first place is on disk. The second is in memory, since a host may have no disk.
    """
    key = f"log of {os.path.realpath(data_dir)}"
    return [_user_folder("/var/tmp", key), _user_folder(_shared_memory(), key)]


def is_default(folder: str) -> bool:
    """Whether this module chose the folder's name, which other users can therefore predict."""
    examples = (_user_folder(_shared_memory(), ""), default_spool(""))
    return any(folder[:-_HASH_DIGITS] == example[:-_HASH_DIGITS] for example in examples)


def path_from_environment() -> str:
    """Return the absolute path of the ring folder that this process's environment selects."""
    folder = os.environ.get("TICKTRACE_RING_DIR")
    if not folder:
        data_dir = os.environ.get("TICKTRACE_DIR") or DEFAULT_DIR
        folder = default_path(
            brokers=os.environ.get("TICKTRACE_BROKERS", ""),
            prefix=os.environ.get("TICKTRACE_TOPIC_PREFIX") or DEFAULT_PREFIX,
            log_dir=os.environ.get("TICKTRACE_LOG_DIR") or data_dir,
        )
    return os.path.abspath(folder)


def _shared_memory() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"


def _user_folder(parent: str, key: str) -> str:
    """Return a path in `parent` that is particular to this user and to `key`."""
    data = os.fsencode(key)
    return f"{parent}/ticktrace-{os.geteuid()}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def prepare(folder: str) -> None:
    """Make the folder if need be. Raises PermissionError if a default one is another user's."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if is_default(folder):  # Anyone could have made this name first.
        status = os.lstat(folder)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{folder} belongs to another user; choose another folder")


def open_private(folder: str, name: str, flags: int = 0) -> int:
    """Open or create a file in the folder, and return its descriptor.

    The file is private to the user, and to those who could replace it anyway.
    """
    folder_mode = os.stat(folder).st_mode
    if folder_mode & stat.S_IWOTH and not folder_mode & stat.S_ISVTX:  # A pod's, but not /tmp.
        mode = 0o666
    elif folder_mode & stat.S_IWGRP:
        mode = 0o660
    else:
        mode = 0o600
    fd = os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, mode)
    if os.fstat(fd).st_uid == os.geteuid():
        os.fchmod(fd, mode)
    return fd


def shipper_is_external() -> bool:
    """Whether the user runs the shipper, so that the library must not start one."""
    return os.environ.get("TICKTRACE_SHIPPER") == "external"


def has_shipper(folder: str) -> bool:
    """Whether a shipper holds the folder's lock now."""
    fd = open_private(folder, SHIPPER_LOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if another thread has just forked.
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def shipper_environment() -> dict[str, str]:
    """Return a copy of the environment whose paths stay right if the program changes directory."""
    environment = dict(os.environ, TICKTRACE_DIR=os.environ.get("TICKTRACE_DIR") or DEFAULT_DIR)
    for name, value in environment.items():
        if value and name.startswith("TICKTRACE_") and name.endswith(("_DIR", "_FILE")):
            environment[name] = os.path.abspath(value)
    return environment


def ensure_shipper(folder: str, environment: dict[str, str]) -> None:
    """Start a shipper unless one is running or on its way. Raises OSError if it cannot."""
    if has_shipper(folder):
        return
    # This may raise. It comes before the claim, which would hold back a process that can start one.
    command = _find_command()
    if not _claim_start(folder):
        return
    import subprocess
    from contextlib import suppress

    with suppress(FileNotFoundError):  # The new shipper may have other settings.
        os.unlink(os.path.join(folder, SHIPPER_OUTAGE))
    variables = dict(environment, TICKTRACE_RING_DIR=folder, TICKTRACE_DISABLE="1")
    variables.pop("TICKTRACE_METRICS_PORT", None)
    script = _IGNORE_SIGNALS + _RESTART_SCRIPT if slurm_step.is_in_job() else _RESTART_SCRIPT
    log = open_private(folder, SHIPPER_LOG, os.O_APPEND)
    try:
        # The new session and the closed descriptors keep the shipper from holding the job's pipes.
        subprocess.run(
            ["/bin/sh", "-c", script, "sh", *command, "ship", "--exit-when-idle"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=variables,
            start_new_session=True,
            check=False,
        )
    finally:
        os.close(log)


def _claim_start(folder: str) -> bool:
    """Try to become the one process that starts the shipper, of the ranks that start together.

    The shipper removes the claim. If none has come up in time, the claim may be taken over.
    """
    claim = os.path.join(folder, SHIPPER_STARTING)
    try:
        os.close(open_private(folder, SHIPPER_STARTING, os.O_EXCL))
    except FileExistsError:
        try:
            if abs(time.time() - os.stat(claim).st_mtime) < _CLAIM_EXPIRY_SECONDS:
                return False
            os.utime(claim)
        except FileNotFoundError:
            return False
    return True


def _find_command() -> list[str]:
    """Return the words that run the `ticktrace` command. Raises FileNotFoundError."""
    from importlib.util import find_spec
    from shutil import which

    if sys.executable and find_spec("ticktrace_cli"):
        return [sys.executable, "-m", "ticktrace_cli"]
    launcher = os.environ.get(LAUNCHER_PYTHON_VARIABLE)
    if launcher:
        return [launcher, "-m", "ticktrace_cli"]
    program = which("ticktrace")
    if program:
        return [os.path.abspath(program)]
    raise FileNotFoundError("the ticktrace command is not installed")
