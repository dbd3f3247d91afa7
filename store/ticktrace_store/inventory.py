"""What the store has of one job, and what it should have and has not."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

from ticktrace_schemas.seen import Seen
from ticktrace_schemas.status import Status
from ticktrace_store import gaps, heartbeats, layout, recovery
from ticktrace_store.chain import Chain
from ticktrace_store.files import Damaged, Files, Gone
from ticktrace_store.gaps import Gap

_CHECKED_FILES = 256  # of each partition
_PARQUET_END = b"PAR1"


def job_folders(files: Files) -> list[layout.JobFolder]:
    names = {*files.names("events"), *files.names("streams")}
    return [layout.JobFolder(name) for name in sorted(names) if not name.startswith(".")]


class Inventory:
    """A damaged file is passed over, and noted in `damaged` by whoever finds it so."""

    def __init__(self, files: Files, job: str) -> None:
        self._files = files
        self.damaged: dict[str, Damaged] = {}  # by path
        # Before the listing, so that no heartbeat counts events that are in a later file.
        self.streams = heartbeats.load(files, job, self.note)
        self.numbers: dict[int, list[int]] = defaultdict(list)  # by partition, in order
        for partition, number in layout.data_files(files.names(layout.events_folder(job))):
            self.numbers[partition].append(number)
        self.chains = {n: Chain(files, job, n, self.note) for n in self.numbers}
        self._seen = {n: self._read_seen(n) for n in self.numbers}
        self._gaps: list[Gap] = []
        self._lost = Counter[str]()
        self._gaps_found_with: int | None = None  # how many files were known to be damaged

    def note(self, damage: Damaged) -> None:
        self.damaged.setdefault(damage.path, damage)

    def seen(self) -> Seen:
        """All that the job has ever stored, in a copy of its own."""
        return Seen(
            {key: list(bounds) for s in self._seen.values() for key, bounds in s.bounds.items()}
        )

    def check_file_ends(self) -> None:
        """Finds the newer files that are cut short, far more cheaply than by reading them."""
        for partition, chain in self.chains.items():
            for number in self.numbers[partition][-_CHECKED_FILES:]:
                with chain.passing_over_damage():
                    self._files.check_end(chain.path(number), _PARQUET_END)

    def gaps(self) -> list[Gap]:
        while self._gaps_found_with != len(self.damaged):
            self._gaps_found_with = len(self.damaged)
            self._gaps = [gap for partition in self.chains for gap in self._find_gaps(partition)]
            self._lost = sum((gap.events for gap in self._gaps if not gap.is_expired), Counter())
        return self._gaps

    def lost(self, stream: str) -> int:
        """How many of its events were stored, in files that are now missing or damaged."""
        self.gaps()
        return self._lost[stream]

    def recover_streams(self, known: Container[str] = ()) -> dict[str, Status]:
        """The streams that have events and no heartbeat, as far as their events tell."""
        found = []
        for partition, seen in self._seen.items():
            unknown = [s for s in seen.streams() if s not in self.streams and s not in known]
            gone = sum((gap.events for gap in self.gaps()), Counter()) if unknown else Counter()
            if counts := {s: seen.end(s) for s in unknown if seen.count(s) > gone[s]}:
                found += recovery.streams(self.chains[partition], self.numbers[partition], counts)
        return {stream.stream: stream for stream in found}

    def _read_seen(self, partition: int) -> Seen:
        chain = self.chains[partition]
        try:
            return chain.newest_seen(self.numbers[partition])
        except Gone:  # It has just expired, and a newer file has its ranges.
            return chain.seen()[1]

    def _find_gaps(self, partition: int) -> Iterator[Gap]:
        chain = self.chains[partition]
        numbers = self.numbers[partition]
        readable = [number for number in numbers if chain.path(number) not in self.damaged]
        with chain.passing_over_damage():
            yield from gaps.find(chain, readable, numbers[-1], self._seen[partition])
