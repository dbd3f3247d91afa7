"""What the two sinks that write the store share: a job that cannot be stored holds up no other."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_store.files import DamagedFile, StoreFiles

_TRIES_BEFORE_STUCK = 3
_STUCK_RETRY_SECONDS = 30
_logger = logging.getLogger("ticktrace")


@dataclass
class Buffer:
    """Records of one job and partition, whose offsets are held until they are stored."""

    first_offset: int
    opened_at: float = field(default_factory=time.monotonic)
    size: int = 0
    next_offset: int = 0
    failures: int = 0  # of its commit, while the store took other files
    retry_at: float = 0.0


class Committer:
    """Runs one sink's commits, and logs each damaged file that they meet once."""

    def __init__(self, sink: str, files: StoreFiles) -> None:
        self.damaged: set[str] = set()  # paths
        self._sink = sink
        self._files = files

    def commit_unless_stuck(self, job: str, buffer: Buffer, commit: Callable[[], None]) -> bool:
        """Returns False for a job that its own files refuse. That waits, with its offset held."""
        if time.monotonic() < buffer.retry_at:
            return False
        try:
            commit()
        except (RetryLater, BadInput) as error:
            self._files.check()  # It raises if the whole store is away.
            buffer.failures += 1
            if buffer.failures < _TRIES_BEFORE_STUCK:
                raise RetryLater(str(error)) from error
            _logger.warning(
                "%s: job %r waits in the log, and others go on: %s", self._sink, job, error
            )
            buffer.retry_at = time.monotonic() + _STUCK_RETRY_SECONDS
            return False
        return True

    def note_damage(self, damage: DamagedFile) -> None:
        """The `OnDamage` of the sink's writes."""
        if damage.path not in self.damaged:
            self.damaged.add(damage.path)
            _logger.warning("%s: %s; going on without it", self._sink, damage)
