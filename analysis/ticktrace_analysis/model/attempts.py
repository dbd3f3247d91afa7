"""A job's attempts: their streams, their names, and the launches that they are in.

An *attempt* is one set of processes that trained together. A *launch* is one `ticktrace run`, or
one job of a scheduler, with all its restarts. The live rules and every view come here.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ticktrace_analysis.model import members, trainings
from ticktrace_analysis.model.trainings import Training
from ticktrace_schemas.status import Status

_AHEAD_NS = 60 * 10**9  # A clock that is less ahead of the log's is taken as right.
_RESTART_COUNTS = re.compile(r"(-r[0-9]+)?(\.[0-9]+)?$")
_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{4}")


@dataclass(frozen=True)
class Attempt:
    """One set of processes that trained together, with their loaders, captures and hosts."""

    name: str
    streams: list[Status]
    aliases: tuple[str, ...] = ()  # Its ranks may have recorded different names.
    launch: str = ""  # the name of the first attempt of its launch
    is_first: bool = True  # of the attempts of its launch that are known
    is_guess: bool = False  # Some of its trainers may belong to another attempt.
    ahead_ns: int = 0  # how far its clock is known to be ahead of the log's

    def __str__(self) -> str:
        size = self.world_size
        part = f" ({self.ranks} of {size} ranks)" if self.ranks < size else ""
        return f"job {self.job}, attempt {self.name}{part}"

    @property
    def job(self) -> str:
        return self.streams[0].job

    @cached_property
    def trainers(self) -> list[Status]:
        return [stream for stream in self.streams if stream.role == "trainer"]

    @property
    def processes(self) -> list[Status]:
        """Its trainers, or all its streams if it has none."""
        return self.trainers or self.streams

    @property
    def world_size(self) -> int:
        return max(stream.world_size for stream in self.processes)

    @property
    def failures(self) -> int:
        """How many failures torchrun had counted before it."""
        return max(stream.failures for stream in self.processes)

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
        """By the log's clock, as far as that is known."""
        return min(stream.started_ns for stream in self.streams) - self.ahead_ns

    @property
    def seen_ns(self) -> int:
        """When it was last known to be alive, on the clock of `started_ns`."""
        return max(s.started_ns if s.imported else s.seen_ns for s in self.streams) - self.ahead_ns

    @property
    def heard_ns(self) -> int:
        """When its last report came, by a clock that is none of its hosts'."""
        return max(stream.heard_ns for stream in self.streams)

    @cached_property
    def state(self) -> str:
        """That of its trainers: loaders are often killed on purpose."""
        states = {stream.state for stream in self.processes}
        return next((s for s in ("running", "dead", "failed") if s in states), "finished")


def attempts(streams: Iterable[Status], taken: Container[str] = ()) -> list[Attempt]:
    """One job's attempts, in the order in which they started. None gets a name that is `taken`."""
    ordered = sorted(streams, key=lambda stream: (stream.started_ns, stream.stream))
    traced = [_with_hints(stream) for stream in ordered if not stream.imported]
    found = trainings.join(Training.of(stream) for stream in traced if stream.role == "trainer")
    found += members.add(found, [stream for stream in traced if stream.role != "trainer"])
    named = _in_launches(list(_named(_in_order(found, traced), taken)))
    return _with_imports(named, [stream for stream in ordered if stream.imported])


def find(found: list[Attempt], name: str) -> Attempt | None:
    """The attempt that has this name, or else this alias."""
    by_name = (attempt for attempt in found if attempt.name == name)
    by_alias = (attempt for attempt in found if name in attempt.aliases)
    return next(by_name, None) or next(by_alias, None)


def numbered(name: str, number: int) -> str:
    """The name of the nth attempt that has recorded this one: `77`, `77#2`; without any, `#1`."""
    return name if name and number == 1 else f"{name}#{number}"


def _with_hints(stream: Status) -> Status:
    """A stream that was stored without hints has its launch or its run in its attempt's name."""
    if stream.launch or stream.run or not stream.attempt:
        return stream
    name = _RESTART_COUNTS.sub("", stream.attempt, count=1) or stream.attempt
    return replace(stream, run=name) if _RUN_ID.fullmatch(name) else replace(stream, launch=name)


def _in_order(found: list[Training], streams: list[Status]) -> list[Attempt]:
    """A host that reports from the log's future has a clock that is ahead by at least that much."""
    ahead_ns: dict[str, int] = {}
    for stream in streams:
        if stream.heard_ns and stream.seen_ns - stream.heard_ns > _AHEAD_NS:
            known_ns = ahead_ns.get(stream.host, 0)
            ahead_ns[stream.host] = max(stream.seen_ns - stream.heard_ns, known_ns)
    unnamed = []
    for training in found:
        own = sorted(training.streams, key=lambda stream: stream.started_ns)
        shift_ns = ahead_ns.get(own[0].host, 0)
        unnamed.append(Attempt("", own, is_guess=training.is_guess, ahead_ns=shift_ns))
    return sorted(unnamed, key=lambda attempt: (attempt.started_ns, attempt.streams[0].stream))


def _named(ordered: list[Attempt], taken: Container[str]) -> Iterator[Attempt]:
    """Names depend on earlier attempts alone, so later ones never change them."""
    counts = Counter[str]()
    used: set[str] = set()

    def next_name(recorded: str) -> str:
        while True:
            counts[recorded] += 1
            name = numbered(recorded, counts[recorded])
            if name not in used and name not in taken:
                used.add(name)
                return name

    for attempt in ordered:
        by_rank = sorted(attempt.processes, key=lambda stream: stream.rank)
        recorded = dict.fromkeys(stream.attempt for stream in by_rank)
        runs = dict.fromkeys(stream.run for stream in by_rank if stream.run)
        names = {each: next_name(each) for each in recorded | runs}
        # Where nodes disagree about the restart count, the one that has counted this restart wins.
        best = min([each for each in recorded if each], key=counts.__getitem__, default=None)
        name = names[best or next(iter(runs), "")]
        aliases = tuple(alias for alias in names.values() if alias != name)
        yield replace(attempt, name=name, aliases=aliases)


def _in_launches(ordered: list[Attempt]) -> list[Attempt]:
    """An attempt is in the launch of the earliest that shares a launcher with it."""
    launches: dict[Hashable, int] = {}
    found = []
    for number, attempt in enumerate(ordered):
        keys = {key for stream in attempt.processes for key in _launchers(stream)}
        first = min(launches.get(key, number) for key in keys) if keys else number
        launches |= dict.fromkeys(keys, first)
        found.append(replace(attempt, launch=ordered[first].name, is_first=first == number))
    return found


def _launchers(stream: Status) -> Iterator[Hashable]:
    if stream.launch:
        yield "launch", stream.launch
    if stream.run:
        yield "run", stream.run
    if not stream.launch and stream.pod:
        yield "pod", stream.pod
    if not (stream.launch or stream.run or stream.pod) and stream.rendezvous:
        yield "torchrun", stream.host, stream.parent_pid


def _with_imports(found: list[Attempt], imported: list[Status]) -> list[Attempt]:
    """Imported files are in the attempt that `import` was given, whatever their ranks and times."""
    by_name = {attempt.name: attempt for attempt in found}
    files = defaultdict(list)
    for stream in imported:
        files[stream.attempt].append(stream)
    for name, own in files.items():
        attempt = by_name.get(name, Attempt(name, [], launch=name))
        by_name[name] = replace(attempt, streams=attempt.streams + own)
    return sorted(by_name.values(), key=lambda attempt: attempt.started_ns)
