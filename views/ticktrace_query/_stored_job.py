"""A job name as the store and the log's tail had it at one moment."""

from ticktrace_analysis.model.attempts import attempts
from ticktrace_query._errors import NotFound
from ticktrace_query._tail import Tail
from ticktrace_schemas.status import StreamStatus
from ticktrace_settings.settings import Settings
from ticktrace_store.inventory import Inventory
from ticktrace_store.reader import JobReader

_MAX_DAMAGED_NAMED = 5


class StoredJob:
    """The reader of a job's events, and its attempts, of which there is at least one."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.tail = Tail(settings)
        self.reader = JobReader(settings.open_store(), name, self.tail.batches())
        self.attempts = attempts(self.reader.streams.values())
        if not self.attempts:
            message = f"there is no job {name!r} in {settings.store}; `ticktrace jobs` lists them"
            raise NotFound(message, self.warnings)

    @property
    def warnings(self) -> list[str]:
        """What keeps events from the tail, and the files that have been found damaged so far."""
        return self.tail.warnings + damage_warnings(self.reader.inventory)

    def lost_events(self, streams: list[StreamStatus]) -> int:
        """How many events of these streams were dropped, or are missing."""
        return sum(stream.dropped + self.reader.count_missing(stream) for stream in streams)


def damage_warnings(inventory: Inventory) -> list[str]:
    """A warning for each of the first damaged files of a job."""
    damaged = list(inventory.damaged.values())[:_MAX_DAMAGED_NAMED]
    return [f"{damage}; restore it, or remove it" for damage in damaged]
