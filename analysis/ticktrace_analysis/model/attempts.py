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
from ticktrace_schemas.status import StreamStatus

_MIN_AHEAD_NS = 60 * 10**9  # A clock that is less ahead of the log's is taken as right.
_RESTART_COUNTS = re.compile(r"(-r[0-9]+)?(\.[0-9]+)?$")
_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{4}")


@dataclass(frozen=True)
class Attempt:
    """One set of processes that trained together, with their loaders, captures and hosts."""

    name: str
    streams: list[StreamStatus]
    aliases: tuple[str, ...] = ()  # Its ranks may have recorded different names.
    launch: str = ""  # the name of the first attempt of its launch
    is_first: bool = True  # of the attempts of its launch that are known
    is_guess: bool = False  # Some of its trainers may belong to another attempt.
    ahead_ns: int = 0  # how far its clock is known to be ahead of the log's

    def __str__(self) -> str:
        text = f"job {self.job}, attempt {self.name}"
        if self.ranks < self.world_size:
            text += f" ({self.ranks} of {self.world_size} ranks)"
        return text

    @property
    def job(self) -> str:
        return self.streams[0].job

    @property
    def is_imported(self) -> bool:
        """Whether it consists of imported files alone."""
        return self.streams[0].imported

    @cached_property
    def trainers(self) -> list[StreamStatus]:
        """The streams that have steps or collectives."""
        return [stream for stream in self.streams if stream.role == "trainer"]

    def trainers_by_rank(self) -> dict[int, StreamStatus]:
        """Each rank's trainer. Of a rank's imported files, it is the last."""
        ordered = sorted(self.trainers, key=lambda stream: stream.started_ns)
        return {stream.rank: stream for stream in ordered}

    @property
    def processes(self) -> list[StreamStatus]:
        """Its trainers, or all its streams if it has none."""
        return self.trainers or self.streams

    @property
    def world_size(self) -> int:
        """How many ranks it should have, or 0 if that is not known."""
        return max(stream.world_size for stream in self.processes)

    @property
    def restart_count(self) -> int:
        """How many failures torchrun had counted before it."""
        return max(stream.failures for stream in self.processes)

    @property
    def ranks(self) -> int:
        """How many ranks have a stream."""
        return len({stream.rank for stream in self.streams})

    @property
    def events(self) -> int:
        """How many events have left their hosts."""
        return sum(stream.events for stream in self.streams)

    @property
    def dropped(self) -> int:
        """How many events found no room on their hosts."""
        return sum(stream.dropped for stream in self.streams)

    @property
    def missing(self) -> int:
        """How many events have left their hosts and are not in the store."""
        return sum(stream.missing for stream in self.streams)

    @property
    def started_ns(self) -> int:
        """When it started, by the log's clock as far as that is known."""
        return min(stream.started_ns for stream in self.streams) - self.ahead_ns

    @property
    def seen_ns(self) -> int:
        """When it was last known to be alive, on the clock of `started_ns`."""
        last_ns = (each.started_ns if each.imported else each.seen_ns for each in self.streams)
        return max(last_ns) - self.ahead_ns

    @property
    def received_ns(self) -> int:
        """When its last heartbeat came, by a clock that is none of its hosts'."""
        return max(stream.received_ns for stream in self.streams)

    @cached_property
    def state(self) -> str:
        """Running, dead, failed or finished, by its trainers: loaders are often killed."""
        states = {stream.state for stream in self.processes}
        for state in ("running", "dead", "failed"):
            if state in states:
                return state
        return "finished"


def attempts(streams: Iterable[StreamStatus], taken: Container[str] = ()) -> list[Attempt]:
    """One job's attempts, in the order in which they started. None gets a name that is `taken`."""
    ordered = sorted(streams, key=lambda stream: (stream.started_ns, stream.stream))
    traced = [_with_hints(stream) for stream in ordered if not stream.imported]
    trainers = [stream for stream in traced if stream.role == "trainer"]
    others = [stream for stream in traced if stream.role != "trainer"]
    groups = trainings.join(map(Training.of, trainers))
    groups += members.add(groups, others)
    named = list(_with_names(_in_order(groups, traced), taken))
    return _with_imports(_with_launches(named), [stream for stream in ordered if stream.imported])


def find(candidates: list[Attempt], name: str) -> Attempt | None:
    """The attempt that has this name, or else this alias."""
    by_name = (attempt for attempt in candidates if attempt.name == name)
    by_alias = (attempt for attempt in candidates if name in attempt.aliases)
    return next(by_name, None) or next(by_alias, None)


def numbered(name: str, number: int) -> str:
    """The name of the nth attempt that has recorded this one: `77`, `77#2`; without any, `#1`."""
    return name if name and number == 1 else f"{name}#{number}"


def _with_hints(stream: StreamStatus) -> StreamStatus:
    """A stream that was stored without hints has its launch or its run in its attempt's name."""
    if stream.launch or stream.run or not stream.attempt:
        return stream
    name = _RESTART_COUNTS.sub("", stream.attempt, count=1) or stream.attempt
    return replace(stream, run=name) if _RUN_ID.fullmatch(name) else replace(stream, launch=name)


def _in_order(groups: list[Training], streams: list[StreamStatus]) -> list[Attempt]:
    """An attempt without a name for each training, in the order of their starts."""
    # A host that reports from the log's future has a clock that is ahead by at least that much.
    ahead_ns: dict[str, int] = defaultdict(int)
    for stream in streams:
        lead_ns = stream.seen_ns - stream.received_ns
        if stream.received_ns and lead_ns > _MIN_AHEAD_NS:
            ahead_ns[stream.host] = max(lead_ns, ahead_ns[stream.host])
    unnamed = []
    for training in groups:
        by_start = sorted(training.streams, key=lambda stream: stream.started_ns)
        lead_ns = ahead_ns[by_start[0].host]
        unnamed.append(Attempt("", by_start, is_guess=training.is_guess, ahead_ns=lead_ns))
    return sorted(unnamed, key=lambda attempt: (attempt.started_ns, attempt.streams[0].stream))


def _with_names(ordered: list[Attempt], taken: Container[str]) -> Iterator[Attempt]:
    """Names the attempts. A name depends on earlier attempts alone, so it never changes."""
    counts = Counter[str]()  # by recorded name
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
        names = {given: next_name(given) for given in recorded | runs}
        # Where nodes disagree about the restart count, the one that has counted this restart wins.
        least_used = min(filter(None, recorded), key=counts.__getitem__, default=None)
        name = names[least_used or next(iter(runs), "")]
        aliases = tuple(alias for alias in names.values() if alias != name)
        yield replace(attempt, name=name, aliases=aliases)


def _with_launches(ordered: list[Attempt]) -> list[Attempt]:
    """Puts each attempt in the launch of the earliest that shares a launcher with it."""
    first_of_launcher: dict[Hashable, int] = {}
    placed = []
    for index, attempt in enumerate(ordered):
        launchers = {key for stream in attempt.processes for key in _launchers(stream)}
        first = min((first_of_launcher.get(key, index) for key in launchers), default=index)
        first_of_launcher |= dict.fromkeys(launchers, first)
        placed.append(replace(attempt, launch=ordered[first].name, is_first=first == index))
    return placed


def _launchers(stream: StreamStatus) -> Iterator[Hashable]:
    if stream.launch:
        yield "launch", stream.launch
    if stream.run:
        yield "run", stream.run
    if not stream.launch and stream.pod:
        yield "pod", stream.pod
    if not (stream.launch or stream.run or stream.pod) and stream.rendezvous:
        yield "torchrun", stream.host, stream.parent_pid


def _with_imports(traced: list[Attempt], imported: list[StreamStatus]) -> list[Attempt]:
    """Adds each imported file to the attempt that `import` was given, whatever its times."""
    by_name = {attempt.name: attempt for attempt in traced}
    files_by_name = defaultdict(list)
    for stream in imported:
        files_by_name[stream.attempt].append(stream)
    for name, files in files_by_name.items():
        attempt = by_name.get(name, Attempt(name, [], launch=name))
        by_name[name] = replace(attempt, streams=attempt.streams + files)
    return sorted(by_name.values(), key=lambda attempt: attempt.started_ns)
