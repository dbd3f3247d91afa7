"""Gives each store an embedded log of its own, for as long as two of them need one at once.

A log has one trace sink at a time, and so one store. A command that runs a sink claims the first
log that is free of other stores: that of PREFIX, then PREFIX.store-2 and so on. The claim is the
file `log/PREFIX.claim`, which its commands hold a shared lock on. Version 1 is a JSON object with
`version`, the `store`, and `is_binding`: whether it outlasts them while the log has events.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import IO

from ticktrace import _folder
from ticktrace_cli import console
from ticktrace_cli.settings import Settings
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_transport import tail

FORMAT_VERSION = 1


def find(settings: Settings) -> Settings:
    """The settings of the log that feeds this store now, for a command that only reads it."""
    routes = [] if settings.brokers else _existing(settings)
    return next((route.settings for route in routes if route.store == settings.store), settings)


@contextmanager
def claimed(settings: Settings, is_worker: bool = False) -> Iterator[Settings]:
    """The settings of a log whose events go to this store and no other, until the block ends.

    A worker also takes events that were sent to no store, or to one that cannot be written.
    """
    if settings.brokers:
        yield settings
        return
    with closing(settings.open_log()) as log:
        partitions = log.partitions(Topic.TIMELINE)  # This refuses a log that another host uses.
    _warn_of_shared_log(settings)
    with _deciding(settings):
        route = _choose(settings, is_worker)
        with closing(route.settings.open_log()) as log:
            log.create_topics(partitions, None)  # The store drops repeats by partition.
        lock = route.claim(is_binding=not is_worker)
    try:
        with lock:
            yield route.settings
    finally:
        with suppress(OSError, RetryLater), _deciding(settings):
            _Route(route.settings).release_if_unused()


class _Route:
    """One log, and the store that has claimed it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.path = settings.log_home / "log" / f"{settings.prefix}.claim"
        self.store: str | None = None
        self.is_binding = False
        with suppress(OSError, ValueError, LookupError, TypeError):  # Then it has no claim.
            found = json.loads(self.path.read_bytes())
            if found["version"] > FORMAT_VERSION:
                raise BadInput(f"{self.path}: format {found['version']} needs a newer ticktrace")
            self.store, self.is_binding = found["store"], found["is_binding"]

    def claim(self, is_binding: bool) -> IO[str]:
        """It holds until the file is closed."""
        is_binding |= self.is_binding and self.store == self.settings.store
        content = {
            "version": FORMAT_VERSION,
            "store": self.settings.store,
            "is_binding": is_binding,
        }
        file = _open(self.settings, self.path)
        fcntl.flock(file, fcntl.LOCK_SH)
        file.write(json.dumps(content))
        file.truncate()
        return file

    def release_if_unused(self) -> None:
        if self.store and not self.is_held() and not (self.is_binding and self.has_events()):
            self.path.unlink()

    def is_held(self) -> bool:
        try:
            with self.path.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def has_events(self) -> bool:
        """Whether any are not in a store yet."""
        with closing(self.settings.open_log()) as log:
            return (
                tail.has_events(log, "convert", Topic.RAW)
                or tail.has_events(log, "pair", Topic.HALVES)
                or any(tail.uncommitted(log, "traces"))
            )


def _choose(settings: Settings, is_worker: bool) -> _Route:
    own = [route for route in _existing(settings) if route.store == settings.store]
    for route in own:
        route.release_if_unused()
        if route.path.exists():
            return route
    return next(route for route in _routes(settings) if _is_free(route, is_worker))


def _is_free(route: _Route, is_worker: bool) -> bool:
    settings = route.settings
    if route.is_held():
        console.say(f"{route.store} is being written too, so this store gets a log of its own")
        return False
    if not route.is_binding:  # Scripts that run by themselves have sent its events.
        return is_worker or settings.has_default_store or not route.has_events()
    if not route.has_events():
        return True
    if is_worker and not _is_writable(route):
        console.say(f"{route.store} cannot be written, so its events go to {settings.store}")
        return True
    console.say(f"events wait for `ticktrace serve --drain --store {route.store}`")
    return False


def _is_writable(route: _Route) -> bool:
    try:
        replace(route.settings, store=route.store or "").open_store().check()
    except (BadInput, RetryLater):
        return False
    return True


def _routes(settings: Settings) -> Iterator[_Route]:
    """Without end. Each has a ring folder of its own, since a shipper sends to one log."""
    yield _Route(settings)
    for number in count(2):
        name = f"store-{number}"
        rings = settings.ring_dir / name
        if _folder.is_default(str(settings.ring_dir)):
            rings = Path(_folder.default_path("", name, str(settings.ring_dir)))
        yield _Route(replace(settings, prefix=f"{settings.prefix}.{name}", ring_dir=rings))


def _existing(settings: Settings) -> list[_Route]:
    return list(takewhile(lambda r: r.path.with_suffix(".sqlite").exists(), _routes(settings)))


@contextmanager
def _deciding(settings: Settings) -> Iterator[None]:
    with _open(settings, settings.log_home / "log" / "claims.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _open(settings: Settings, path: Path) -> IO[str]:
    return os.fdopen(Access.of(settings.log_home).open(path), "w")


def _warn_of_shared_log(settings: Settings) -> None:
    unused = settings.data_dir / "log"
    if settings.log_dir is None and settings.log_home != settings.data_dir and unused.exists():
        console.say(
            f"warning: {unused} is not on a local disk, and is not used. Store what it has with"
            f" `ticktrace serve --drain --log-dir {settings.data_dir}`, and remove it"
        )
