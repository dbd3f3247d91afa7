"""Claims an embedded log for a store, so that each job goes where it was sent."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from ticktrace_cli import console
from ticktrace_cli.workers.group import Runnable
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic
from ticktrace_settings.claims import Claim, locked_claims
from ticktrace_settings.log_choice import all_claims, existing_claims
from ticktrace_settings.settings import Settings

_STANDBY_SECONDS = 1


@contextmanager
def claimed_for_job(settings: Settings) -> Iterator[Settings]:
    """Gives the settings of a log that feeds this store and no other, and holds it meanwhile."""
    if settings.brokers:
        yield settings
        return
    partitions = _open_first_log(settings)
    with locked_claims(settings):
        ours = (each for each in existing_claims(settings) if each.store == settings.store)
        claim = next(filter(Claim.is_in_force, ours), None)
        claim = claim or next(filter(_is_free_for_jobs, all_claims(settings)))
        with closing(claim.settings.open_log()) as log:
            log.create_topics(partitions, None)  # The store drops repeats by partition.
        held = claim.take(has_jobs=True)
    with held:
        yield claim.settings


def logs_to_drain(settings: Settings) -> Iterator[Settings]:
    """Each log whose events this store is to get, claimed until the next is asked for."""
    if settings.brokers:
        yield settings
        return
    _open_first_log(settings)
    for of_log in [claim.settings for claim in existing_claims(settings)]:
        with locked_claims(settings):
            claim = Claim(of_log)
            if not _may_drain(claim, is_first=of_log is settings):
                continue
            held = claim.take(has_jobs=False)
        with held:
            yield of_log


class ClaimingSink:
    """A sink of the store on the first log. It stands by while another store has that."""

    def __init__(self, settings: Settings, sink: Runnable) -> None:
        self._settings = settings
        self._sink = sink
        self.stats = sink.stats

    def samples(self) -> Iterator[Sample]:
        """The sink's metrics."""
        return self._sink.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Waits for the claim, and runs the sink while holding it."""
        if self._settings.brokers:
            self._sink.run(stop, drain)
            return
        _open_first_log(self._settings)
        held = self._wait_for_claim(stop, drain)
        if held:
            with held:
                self._sink.run(stop, drain)

    def _wait_for_claim(self, stop: threading.Event, drain: bool) -> ExitStack | None:
        settings = self._settings
        while True:
            with locked_claims(settings):
                claim = Claim(settings)
                if claim.store == settings.store or not claim.is_in_force():
                    return claim.take(has_jobs=False)
            if not self.stats.is_ready:
                if self.stats.stage_name == "traces":  # It speaks for the step sink beside it.
                    console.say(f"{_why_taken(claim)}; until then this trace sink stands by")
                self.stats.is_ready = True
            self.stats.mark_alive()
            if drain or stop.wait(_STANDBY_SECONDS):
                return None


def _is_free_for_jobs(claim: Claim) -> bool:
    if claim.is_in_force():
        console.say(f"{_why_taken(claim)}; this store gets another log")
        return False
    # What scripts have sent without `run` is for the default store, or for a worker's.
    return claim.settings.has_default_store or not claim.has_events()


def _may_drain(claim: Claim, is_first: bool) -> bool:
    if claim.store == claim.settings.store:
        return True
    if not claim.is_in_force():
        return is_first
    if not claim.is_held() and not _is_store_writable(claim):
        console.say(f"{claim.store} cannot be written, so its events go to {claim.settings.store}")
        return True
    console.say(_why_taken(claim))
    return False


def _why_taken(claim: Claim) -> str:
    if claim.is_held():
        return f"the log feeds {claim.store} until that store's commands end"
    return f"the log has events that wait for `ticktrace serve --drain --store {claim.store}`"


def _is_store_writable(claim: Claim) -> bool:
    try:
        replace(claim.settings, store=claim.store or "").open_store().check()
    except (BadInput, RetryLater):
        return False
    return True


def _open_first_log(settings: Settings) -> int:
    """Returns its number of partitions. Raises RetryLater if another host is using it."""
    unused = settings.data_dir / "log"
    if settings.log_dir is None and settings.log_home != settings.data_dir and unused.exists():
        console.say(
            f"warning: {unused} is not on a local disk, and is not used. Store what it has with"
            f" `ticktrace serve --drain --log-dir {settings.data_dir}`, and remove it"
        )
    with closing(settings.open_log()) as log:
        return log.partitions(Topic.TIMELINE)
