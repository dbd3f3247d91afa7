"""Groups a job's streams into its attempts."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from ticktrace_schemas.status import Status

_started = attrgetter("started_ns")
_SILENT_NS = 5_000_000_000


@dataclass(frozen=True)
class Attempt:
    name: str  # "#1", "#2" and so on where the streams have none
    streams: list[Status]

    def __str__(self) -> str:
        world_size = max(stream.world_size for stream in self.streams)
        part = f" ({self.ranks} of {world_size} ranks)" if self.ranks < world_size else ""
        return f"job {self.streams[0].job}, attempt {self.name}{part}"

    @property
    def ranks(self) -> int:
        return len({stream.rank for stream in self.streams})

    @property
    def events(self) -> int:
        return sum(stream.events for stream in self.streams)

    @property
    def dropped(self) -> int:
        return sum(stream.dropped for stream in self.streams)

    @property
    def missing(self) -> int:
        return sum(stream.missing for stream in self.streams)

    @property
    def started_ns(self) -> int:
        return min(stream.started_ns for stream in self.streams)

    @property
    def state(self) -> str:
        """Of the trainers, if there are any: loaders are often killed on purpose."""
        trainers = [stream for stream in self.streams if stream.role == "trainer"]
        states = {stream.state for stream in trainers or self.streams}
        return next((s for s in ("running", "dead", "failed") if s in states), "finished")


def attempts(streams: Iterable[Status]) -> list[Attempt]:
    """In the order that they started."""
    named: dict[str, list[Status]] = defaultdict(list)
    for stream in sorted(streams, key=_started):
        named[stream.attempt].append(stream)
    runs = enumerate(_runs(named.pop("", [])), 1)
    found = [Attempt(f"#{number}", run) for number, run in runs]
    return sorted(found + [Attempt(name, group) for name, group in named.items()], key=_started)


def _runs(streams: list[Status]) -> list[list[Status]]:
    """A new run begins when a rank gets a new trainer after its last one ended."""
    boundaries: list[int] = []
    trainers: dict[int, Status] = {}
    for stream in streams:
        if stream.role != "trainer":
            continue
        last = trainers.get(stream.rank)
        if last and _was_over(last, stream.started_ns):
            # Ranks that the last run lacked may have started already, and so may new loaders.
            old = {
                rank: trainer
                for rank, trainer in trainers.items()
                if trainer.started_ns <= last.seen_ns or _was_over(trainer, stream.started_ns)
            }
            trainers = {rank: t for rank, t in trainers.items() if rank not in old}
            first_ns = min(trainer.started_ns for trainer in (stream, *trainers.values()))
            times = (ns for t in old.values() for ns in (t.started_ns, t.seen_ns))
            boundaries.append(max((ns for ns in times if ns < first_ns), default=first_ns - 1))
        trainers[stream.rank] = stream
    runs: dict[int, list[Status]] = defaultdict(list)
    for stream in streams:
        runs[bisect_right(boundaries, stream.started_ns - 1)].append(stream)
    return list(runs.values())


def _was_over(stream: Status, ns: int) -> bool:
    """A stream whose host was lost never reports its end; it just stays silent."""
    return stream.seen_ns < ns - (0 if stream.ended else _SILENT_NS)
