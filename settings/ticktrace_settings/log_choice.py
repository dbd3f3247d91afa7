"""Chooses the embedded log for a store, so that each job goes where it was sent.

The *first* log has the user's topic prefix. Workers use it, and so do scripts that trace without
`run`. While one store has it, the jobs of another get the log PREFIX.store-2, and so on.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from ticktrace._shared import ring_folder
from ticktrace_cli import console
from ticktrace_cli.workers.group import Runnable
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic
from ticktrace_settings.claims import Claim, deciding
from ticktrace_settings.settings import Settings

_STANDBY_SECONDS = 1


def feeding(settings: Settings) -> list[Settings]:
    """The settings of each log that may have events for this store."""
    if settings.brokers:
        return [settings]
    first, *others = _existing(settings) or [Claim(settings)]
    is_anothers = first.store not in (None, settings.store) and (first.has_jobs or first.is_held())
    own = [claim.settings for claim in others if claim.store == settings.store]
    return own if is_anothers else [settings, *own]


def find(settings: Settings) -> Settings:
    """For a command that reads one log and no store."""
    if settings.brokers:
        return settings
    own = (claim.settings for claim in _existing(settings) if claim.store == settings.store)
    return next(own, settings)


@contextmanager
def claimed(settings: Settings) -> Iterator[Settings]:
    """For a command that sends a job: the settings of a log that feeds this store and no other."""
    if settings.brokers:
        yield settings
        return
    partitions = _open_first(settings)
    with deciding(settings):
        own = (c for c in _existing(settings) if c.store == settings.store and c.is_in_force())
        claim = next(own, None) or next(filter(_is_free_for_jobs, _claims(settings)))
        with closing(claim.settings.open_log()) as log:
            log.create_topics(partitions, None)  # The store drops repeats by partition.
        held = claim.take(has_jobs=True)
    with held:
        yield claim.settings


def to_drain(settings: Settings) -> Iterator[Settings]:
    """Each log whose events this store is to get, claimed until the next is asked for."""
    if settings.brokers:
        yield settings
        return
    _open_first(settings)
    for each in [claim.settings for claim in _existing(settings)]:
        with deciding(settings):
            claim = Claim(each)
            held = claim.take(has_jobs=False) if _may_drain(claim, each is settings) else None
        if held:
            with held:
                yield each


class ClaimingSink:
    """A trace sink on the first log. It stands by for as long as another store has that."""

    def __init__(self, settings: Settings, sink: Runnable) -> None:
        self._settings = settings
        self._sink = sink
        self.stats = sink.stats

    def samples(self) -> Iterator[Sample]:
        return self._sink.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        held: ExitStack | None = ExitStack()
        if not self._settings.brokers:
            _open_first(self._settings)
            held = self._wait_for_claim(stop, drain)
        if held:
            with held:
                self._sink.run(stop, drain)

    def _wait_for_claim(self, stop: threading.Event, drain: bool) -> ExitStack | None:
        settings = self._settings
        while True:
            with deciding(settings):
                claim = Claim(settings)
                if claim.store == settings.store or not claim.is_in_force():
                    return claim.take(has_jobs=False)
            if not self.stats.ready:
                console.say(f"{_other_store(claim)}; until then this trace sink stands by")
                self.stats.ready = True
            self.stats.beat()
            if drain or stop.wait(_STANDBY_SECONDS):
                return None


def _is_free_for_jobs(claim: Claim) -> bool:
    if claim.is_in_force():
        console.say(f"{_other_store(claim)}; this store gets another log")
        return False
    # What scripts have sent without `run` is for the default store, or for a worker's.
    return claim.settings.has_default_store or not claim.has_events()


def _may_drain(claim: Claim, is_first: bool) -> bool:
    if claim.store == claim.settings.store:
        return True
    if not claim.is_in_force():
        return is_first
    if not claim.is_held() and not _can_be_written(claim):
        console.say(f"{claim.store} cannot be written, so its events go to {claim.settings.store}")
        return True
    console.say(_other_store(claim))
    return False


def _other_store(claim: Claim) -> str:
    if claim.is_held():
        return f"the log feeds {claim.store} until that store's commands end"
    return f"the log has events that wait for `ticktrace serve --drain --store {claim.store}`"


def _can_be_written(claim: Claim) -> bool:
    try:
        replace(claim.settings, store=claim.store or "").open_store().check()
    except (BadInput, RetryLater):
        return False
    return True


def _claims(settings: Settings) -> Iterator[Claim]:
    """Without end. Each log has a ring folder of its own, since a shipper sends to one log."""
    yield Claim(settings)
    for number in count(2):
        name = f"store-{number}"
        rings = settings.ring_dir / name
        if ring_folder.is_default(str(settings.ring_dir)):
            rings = Path(ring_folder.default_path("", name, str(settings.ring_dir)))
        yield Claim(replace(settings, prefix=f"{settings.prefix}.{name}", ring_dir=rings))


def _existing(settings: Settings) -> list[Claim]:
    return list(takewhile(lambda claim: claim.has_log, _claims(settings)))


def _open_first(settings: Settings) -> int:
    """Gives its number of partitions. Raises RetryLater if another host is using it."""
    unused = settings.data_dir / "log"
    if settings.log_dir is None and settings.log_home != settings.data_dir and unused.exists():
        console.say(
            f"warning: {unused} is not on a local disk, and is not used. Store what it has with"
            f" `ticktrace serve --drain --log-dir {settings.data_dir}`, and remove it"
        )
    with closing(settings.open_log()) as log:
        return log.partitions(Topic.TIMELINE)
