"""What the store has of one job, and what is missing from it."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.status import StreamStatus
from ticktrace_store import gaps, heartbeats, listing, recovery
from ticktrace_store.chain import FileChain
from ticktrace_store.files import DamagedFiles, StoreFiles
from ticktrace_store.gaps import Gap
from ticktrace_store.layout import Table
from ticktrace_store.snapshot import Snapshot

_MAX_CHECKED_FILES = 256  # of each partition
_PARQUET_MAGIC = b"PAR1"


class Inventory:
    """A snapshot of one job's streams and data files.

    A damaged file is skipped. It is added to `damaged` when something first tries to read it.
    """

    def __init__(self, files: StoreFiles, job: str) -> None:
        self._files = files
        self.damaged = DamagedFiles()
        # Before the listing, so that no heartbeat counts events that are in a later file.
        self.streams = heartbeats.load(files, job, self.damaged.note)

        self.snapshots = [
            Snapshot(FileChain(files, job, partition, self.damaged.note), listed)
            for partition, listed in listing.list_chains(files, job, Table.EVENTS).items()
        ]

        # The gaps are found on demand, and again whenever more files have turned out damaged.
        self._gaps: list[Gap] = []
        self._lost_by_stream = Counter[str]()
        self._damaged_count_at_gaps: int | None = None

    def seen(self) -> SeenEvents:
        """Returns all that the job has ever stored, as a copy that the caller may change."""
        bounds = {}
        for snapshot in self.snapshots:
            for key, key_bounds in snapshot.seen.bounds.items():
                bounds[key] = list(key_bounds)
        return SeenEvents(bounds)

    def check_file_ends(self) -> None:
        """Finds the newer files that are cut short, far more cheaply than by reading them."""
        for snapshot in self.snapshots:
            for file in snapshot.files[-_MAX_CHECKED_FILES:]:
                with snapshot.chain.skip_if_unreadable():
                    self._files.check_end(snapshot.chain.path(file), _PARQUET_MAGIC)

    def gaps(self) -> list[Gap]:
        """Returns the runs of files that have expired, are missing or are known to be damaged."""
        self._update_gaps()
        return self._gaps

    def count_lost(self, stream: str) -> int:
        """Counts the stream's events that were stored in files that are now missing or damaged."""
        self._update_gaps()
        return self._lost_by_stream[stream]

    def has_expired_events(self) -> bool:
        """Whether retention has taken any of the job's events."""
        return any(gap.is_expired for gap in self.gaps())

    def streams_with_rows(self) -> set[str]:
        """Returns the streams that have events in files that are neither gone nor damaged."""
        in_gaps = _total_events(self.gaps())
        return {
            stream
            for snapshot in self.snapshots
            for stream in snapshot.seen.streams()
            if snapshot.seen.count(stream) > in_gaps[stream]
        }

    def recover_streams(self, known: Container[str] = ()) -> dict[str, StreamStatus]:
        """Rebuilds the status of each stream that has events, no heartbeat and is not `known`."""
        recovered = {}
        for snapshot in self.snapshots:
            seen = snapshot.seen
            orphans = [
                stream
                for stream in seen.streams()
                if stream not in self.streams and stream not in known
            ]
            if not orphans:
                continue
            in_gaps = _total_events(self.gaps())
            event_counts = {
                stream: seen.end_index(stream)
                for stream in orphans
                if seen.count(stream) > in_gaps[stream]
            }
            if not event_counts:
                continue
            for status in recovery.rebuild_statuses(snapshot, event_counts):
                recovered[status.stream] = status
        return recovered

    def _update_gaps(self) -> None:
        # Looking for gaps opens files, and so may itself find more damage.
        while self._damaged_count_at_gaps != len(self.damaged):
            self._damaged_count_at_gaps = len(self.damaged)
            self._gaps = [gap for each in self.snapshots for gap in self._find_gaps(each)]
            self._lost_by_stream = _total_events(gap for gap in self._gaps if not gap.is_expired)

    def _find_gaps(self, snapshot: Snapshot) -> Iterator[Gap]:
        path = snapshot.chain.path
        readable = [file for file in snapshot.files if path(file) not in self.damaged]
        return gaps.find(snapshot, readable)


def _total_events(gaps: Iterable[Gap]) -> Counter[str]:
    return sum((gap.events for gap in gaps), Counter())
