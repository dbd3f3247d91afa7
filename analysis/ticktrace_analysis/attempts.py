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
            # The new run's launcher and loaders may start before its first trainer does.
            over = (t.seen_ns for t in trainers.values() if t.seen_ns < stream.started_ns)
            boundaries.append(max(*over, *(t.started_ns for t in trainers.values())))
            trainers = {}
        trainers[stream.rank] = stream
    runs: dict[int, list[Status]] = defaultdict(list)
    for stream in streams:
        runs[bisect_right(boundaries, stream.started_ns - 1)].append(stream)
    return list(runs.values())


def _was_over(stream: Status, ns: int) -> bool:
    """A stream whose host was lost never reports its end; it just stays silent."""
    return stream.seen_ns < ns - (0 if stream.ended else _SILENT_NS)
