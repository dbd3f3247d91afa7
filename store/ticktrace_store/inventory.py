"""What the store has of one job, and what is missing from it."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator

from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.status import StreamStatus
from ticktrace_store import gaps, heartbeats, layout, recovery
from ticktrace_store.chain import FileChain
from ticktrace_store.files import DamagedFiles, FileGone, StoreFiles
from ticktrace_store.gaps import Gap

_MAX_CHECKED_FILES = 256  # of each partition
_PARQUET_MAGIC = b"PAR1"


def job_folders(files: StoreFiles) -> list[layout.JobFolder]:
    """Lists the jobs that have events or heartbeats in the store."""
    names = {*files.list_names("events"), *files.list_names("streams")}
    return [layout.JobFolder(name) for name in sorted(names) if not name.startswith(".")]


class Inventory:
    """A snapshot of one job's streams and data files.

    A damaged file is skipped. It is added to `damaged` when something first tries to read it.
    """

    def __init__(self, files: StoreFiles, job: str) -> None:
        self._files = files
        self.damaged = DamagedFiles()
        # Before the listing, so that no heartbeat counts events that are in a later file.
        self.streams = heartbeats.load(files, job, self.damaged.note)

        # These three are by partition.
        self.file_numbers: dict[int, list[int]] = defaultdict(list)
        for partition, number in layout.parse_data_files(files.list_names(layout.data_folder(job))):
            self.file_numbers[partition].append(number)
        self.chains = {
            partition: FileChain(files, job, partition, self.damaged.note)
            for partition in self.file_numbers
        }
        self._seen = {partition: self._read_seen(partition) for partition in self.file_numbers}

        # The gaps are found on demand, and again whenever more files have turned out damaged.
        self._gaps: list[Gap] = []
        self._lost_by_stream = Counter[str]()
        self._damaged_count_at_gaps: int | None = None

    def seen(self) -> SeenEvents:
        """Returns all that the job has ever stored, as a copy that the caller may change."""
        bounds = {}
        for seen in self._seen.values():
            for key, key_bounds in seen.bounds.items():
                bounds[key] = list(key_bounds)
        return SeenEvents(bounds)

    def check_file_ends(self) -> None:
        """Finds the newer files that are cut short, far more cheaply than by reading them."""
        for partition, chain in self.chains.items():
            for number in self.file_numbers[partition][-_MAX_CHECKED_FILES:]:
                with chain.skip_if_unreadable():
                    self._files.check_end(chain.path(number), _PARQUET_MAGIC)

    def gaps(self) -> list[Gap]:
        """Returns the runs of files that have expired, are missing or are known to be damaged."""
        self._update_gaps()
        return self._gaps

    def count_lost(self, stream: str) -> int:
        """Counts the stream's events that were stored in files that are now missing or damaged."""
        self._update_gaps()
        return self._lost_by_stream[stream]

    def recover_streams(self, known: Container[str] = ()) -> dict[str, StreamStatus]:
        """Rebuilds the status of each stream that has events, no heartbeat and is not `known`."""
        recovered = {}
        for partition, seen in self._seen.items():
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
            chain = self.chains[partition]
            numbers = self.file_numbers[partition]
            for status in recovery.rebuild_statuses(chain, numbers, event_counts):
                recovered[status.stream] = status
        return recovered

    def _read_seen(self, partition: int) -> SeenEvents:
        chain = self.chains[partition]
        try:
            return chain.newest_seen(self.file_numbers[partition])
        except FileGone:  # It has just expired, and a newer file has its ranges.
            _, seen = chain.seen()
            return seen

    def _update_gaps(self) -> None:
        # Looking for gaps opens files, and so may itself find more damage.
        while self._damaged_count_at_gaps != len(self.damaged):
            self._damaged_count_at_gaps = len(self.damaged)
            self._gaps = [gap for partition in self.chains for gap in self._find_gaps(partition)]
            self._lost_by_stream = _total_events(gap for gap in self._gaps if not gap.is_expired)

    def _find_gaps(self, partition: int) -> Iterator[Gap]:
        chain = self.chains[partition]
        numbers = self.file_numbers[partition]
        readable = [number for number in numbers if chain.path(number) not in self.damaged]
        with chain.skip_if_unreadable():
            yield from gaps.find(chain, readable, newest=numbers[-1], seen=self._seen[partition])


def _total_events(gaps: Iterable[Gap]) -> Counter[str]:
    return sum((gap.events for gap in gaps), Counter())
