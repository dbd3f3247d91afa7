"""A store's claim on an embedded log. A log has one trace sink at a time, and so one store.

The claim is `log/PREFIX.claim`, on which its commands hold a shared lock. A copy in the ring folder
outlives a data folder that is removed under them. Version 1 is a JSON object with `version`, the
`store` and `has_jobs`.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ticktrace._shared import ring_folder
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_shipper.folder import ring_names
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport import tail

FORMAT_VERSION = 1
_COPY_NAME = "shipper.claim"


@contextmanager
def locked_claims(settings: Settings) -> Iterator[None]:
    """Holds the lock under which a command reads and changes the claims on a folder's logs."""
    path = settings.log_home / "log" / "claims.lock"
    with open(Access.of(settings.log_home).open(path)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Claim:
    """The claim on the log of some settings, as it was when this was made."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store: str | None = None  # None: the log is not claimed
        self.has_jobs = False  # Jobs were sent to the store, so what they leave is owed to it.
        self._path = settings.log_home / "log" / f"{settings.prefix}.claim"
        self._paths = [self._path, settings.ring_dir / _COPY_NAME]
        for path in self._paths:
            if self.store is None:
                self._read(path)

    @property
    def has_log(self) -> bool:
        """Whether the log exists, or has been removed under a command that holds it."""
        return self.store is not None or self._path.with_suffix(".sqlite").exists()

    def is_in_force(self) -> bool:
        """Whether a command holds it, or its store is owed events."""
        if self.store is None:
            return False
        return self.is_held() or (self.has_jobs and (self._has_rings() or self.has_events()))

    def is_held(self) -> bool:
        """Whether a running command holds it."""
        return any(map(_is_locked, self._paths))

    def has_events(self) -> bool:
        """Whether the log has events, or summaries of them, that are in no store yet."""
        with closing(self.settings.open_log()) as log:
            return (
                tail.has_unhandled_events(log, "convert", Topic.RAW)
                or tail.has_unhandled_events(log, "pair", Topic.HALVES)
                or any(tail.uncommitted_batches(log, "traces"))
                or tail.has_unhandled_events(log, "summarize", Topic.TIMELINE)
                or tail.has_uncommitted(log, "steps", Topic.STEPS)
            )

    def take(self, has_jobs: bool) -> ExitStack:
        """Claims the log for the settings' store, and holds it until the result is closed."""
        settings = self.settings
        has_jobs |= self.has_jobs and self.store == settings.store
        text = json.dumps(
            {"version": FORMAT_VERSION, "store": settings.store, "has_jobs": has_jobs}
        )
        descriptors = [Access.of(settings.log_home).open(self._path)]
        with suppress(OSError):  # The job says what is wrong with its ring folder.
            ring_folder.prepare(str(settings.ring_dir))
            descriptors.append(ring_folder.open_private(str(settings.ring_dir), _COPY_NAME))
        held = ExitStack()
        held.callback(_release, settings)
        for descriptor in descriptors:
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.ftruncate(descriptor, os.write(descriptor, text.encode()))
        return held

    def remove(self) -> None:
        """Deletes the claim and its copy."""
        for path in self._paths:
            with suppress(OSError):
                path.unlink()

    def _read(self, path: Path) -> None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            content = json.loads(path.read_bytes())
            if content["version"] > FORMAT_VERSION:
                raise BadInput(f"{path}: format {content['version']} needs a newer ticktrace")
            self.has_jobs = content["has_jobs"]
            self.store = content["store"]

    def _has_rings(self) -> bool:
        """Whether there are rings of processes that have outlived their `run`."""
        folder = self.settings.ring_dir
        if not folder.is_dir():
            return False
        for name in ring_names(folder):
            with suppress(OSError, ValueError):
                if RingFile(folder / name).identity.get("run"):
                    return True
        return False


def _release(settings: Settings) -> None:
    with suppress(OSError, RetryLater), locked_claims(settings):
        claim = Claim(settings)
        if not claim.is_in_force():
            claim.remove()


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It is not there.
        pass
    return False
