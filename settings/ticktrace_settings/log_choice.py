"""Finds the embedded log of a store, so that each job is read from where it was sent.

The *first* log has the user's topic prefix. Workers use it, and so do scripts that trace without
`run`. While one store has it, the jobs of another get the log PREFIX.store-2, and so on.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from ticktrace._shared import ring_folder
from ticktrace_settings.claims import Claim
from ticktrace_settings.settings import Settings


def feeding(settings: Settings) -> list[Settings]:
    """The settings of each log that may have events for this store."""
    if settings.brokers:
        return [settings]
    first, *others = existing_claims(settings) or [Claim(settings)]
    later = [claim.settings for claim in others if claim.store == settings.store]
    is_for_another_store = first.store not in (None, settings.store)
    if is_for_another_store and (first.has_jobs or first.is_held()):
        return later
    return [settings, *later]


def find(settings: Settings) -> Settings:
    """The settings of this store's log, for a command that reads one log and no store."""
    if not settings.brokers:
        for claim in existing_claims(settings):
            if claim.store == settings.store:
                return claim.settings
    return settings


def all_claims(settings: Settings) -> Iterator[Claim]:
    """The claims on the first log, the second and so on, without end."""
    yield Claim(settings)
    for number in count(2):
        # Each log has a ring folder of its own, since a shipper sends to one log.
        name = f"store-{number}"
        rings = settings.ring_dir / name
        if ring_folder.is_default(str(settings.ring_dir)):
            rings = Path(ring_folder.default_path("", name, str(settings.ring_dir)))
        yield Claim(replace(settings, prefix=f"{settings.prefix}.{name}", ring_dir=rings))


def existing_claims(settings: Settings) -> list[Claim]:
    """The claims on the logs that exist."""
    return list(takewhile(lambda claim: claim.has_log, all_claims(settings)))
