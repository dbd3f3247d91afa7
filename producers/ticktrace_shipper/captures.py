"""Ships the folder's capture files, a little in each turn, so that the rings never wait long."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import StreamState
from ticktrace_shipper.folder import capture_names
from ticktrace_transport.stats import WorkerStats, logger

_TURN_SECONDS = 0.1
# All that reading a damaged file can raise, beside BadValue.
_UNREADABLE_FILE_ERRORS = (
    BadInput,
    OSError,
    ValueError,
    ArithmeticError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
)


class CaptureShipper:
    """Ships one capture file after another, and removes each. An unreadable one becomes `.bad`."""

    def __init__(self, folder: Path, stats: WorkerStats) -> None:
        self._folder = folder
        self._stats = stats
        self._batches: Generator[Batch | None, None, None] | None = None  # of the file in progress
        self._unsent: Batch | None = None

    def ship_some(self, send: Callable[[Batch], bool]) -> bool:
        """Works for about a tenth of a second, and returns whether more could be done at once.

        `send` returns False if it has no room, and then gets the same batch again in the next call.
        """
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            if self._unsent is not None and not send(self._unsent):
                return False
            self._unsent = None
            if self._batches is None:
                names = capture_names(self._folder)
                if not names:
                    return False
                self._batches = self._read(self._folder / min(names))
            try:
                self._unsent = next(self._batches)
            except StopIteration:
                self._batches = None
        return True

    def _read(self, path: Path) -> Generator[Batch | None, None, None]:
        """Yields a file's batches. It is resumed, and removes the file, only once they are sent."""
        # Most jobs never capture, and the importers would take 2 MB of each host.
        from ticktrace_importers.values import BadValue
        from ticktrace_shipper.capture_file import CaptureFile

        unreadable_errors = (BadValue, *_UNREADABLE_FILE_ERRORS)
        file = None
        try:
            file = CaptureFile(path)
            yield from file.batches()
            path.unlink()
        except unreadable_errors as error:
            logger.error("%s: cannot be shipped, and is kept as .bad: %s", path, error)
            self._stats.counts[metrics.BAD_RECORDS] += 1
            with suppress(OSError):
                path.rename(path.with_suffix(".bad"))
            if file:
                with suppress(*unreadable_errors):
                    yield file.report(StreamState.FAILED)
