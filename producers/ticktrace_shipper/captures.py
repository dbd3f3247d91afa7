"""Ships the folder's capture files, a little in each turn, so that the rings never wait long."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from ticktrace_importers.values import BadValue
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import State
from ticktrace_shipper.capture_file import CaptureFile
from ticktrace_shipper.folder import capture_names
from ticktrace_transport.stats import Stats, logger

_TURN_SECONDS = 0.1
_UNREADABLE = (
    *(BadInput, BadValue, OSError, ValueError, ArithmeticError),
    *(LookupError, TypeError, AttributeError, RecursionError),
)


class Captures:
    def __init__(self, folder: Path, stats: Stats) -> None:
        self._folder, self._stats = folder, stats
        self._batches: Generator[Batch | None, None, None] | None = None
        self._refused: Batch | None = None

    def turn(self, put: Callable[[Batch], bool]) -> bool:
        """True if more could be done at once. `put` is false if it has no room."""
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            if self._refused is not None and not put(self._refused):
                return False
            self._refused = None
            if self._batches is None:
                if not (names := capture_names(self._folder)):
                    return False
                self._batches = self._read(self._folder / min(names))
            try:
                self._refused = next(self._batches)
            except StopIteration:
                self._batches = None
        return True

    def _read(self, path: Path) -> Generator[Batch | None, None, None]:
        file = None
        try:
            file = CaptureFile(path)
            yield from file.batches()
            path.unlink()
        except _UNREADABLE as error:
            logger.error("%s: cannot be shipped, and is kept as .bad: %s", path, error)
            self._stats.counts[metrics.BAD_RECORDS] += 1
            with suppress(OSError):
                path.rename(path.with_suffix(".bad"))
            with suppress(*_UNREADABLE):
                yield file.report(State.FAILED) if file else None
