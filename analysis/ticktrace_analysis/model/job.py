"""What the rules are given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ticktrace_analysis.findings import BlindSpot, Failure
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.episodes import HELD_STEPS
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array
from ticktrace_schemas.status import Status

SILENT_SECONDS = 30.0


def trainers(streams: Iterable[Status]) -> dict[int, Status]:
    """Each rank's trainer. Of a rank's imported files, it is the last."""
    ordered = sorted(streams, key=lambda stream: stream.started_ns)
    return {stream.rank: stream for stream in ordered if stream.role == "trainer"}


@dataclass(frozen=True)
class JobModel:
    attempt: Attempt
    history: History
    # By stream: seconds since its last heartbeat, by the log's clock. None at all means that the
    # steps at hand are not the newest, so that nothing can be said of where the ranks stand.
    silence: Mapping[str, float] | None
    lost: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # dropped and missing
    is_excerpt: bool = False  # The user has chosen the steps.
    is_live: bool = False  # It may have steps from before the log was read.
    failures: Sequence[Failure] = ()  # of the earlier attempts of its launch, if it is the newest
    view_limits: Sequence[BlindSpot] = ()  # what the view has left out, or could not read

    @cached_property
    def trainers(self) -> dict[int, Status]:
        return trainers(self.attempt.streams)

    @cached_property
    def hosts(self) -> dict[int, str]:
        streams = sorted(self.attempt.streams, key=lambda stream: stream.role == "trainer")
        return {stream.rank: stream.host for stream in streams if stream.host}

    @cached_property
    def times(self) -> StepTimes:
        """Without a process's first step, in which it starts workers, allocates and compiles."""
        return self._warm(self.history.times())

    @cached_property
    def trend(self) -> StepTimes:
        return self._warm(self.history.trend)

    @cached_property
    def peers(self) -> list[Array]:
        return self.history.groups.peers(self.times.ranks)

    @cached_property
    def is_capture(self) -> bool:
        """It has too few steps for anything to hold, and will get no more."""
        is_whole = self.is_excerpt or self.attempt.state != "running"
        is_whole &= not self.is_live or bool(self.history.seen_from_start)
        return is_whole and len(self.times) < HELD_STEPS

    @property
    def is_ambiguous(self) -> bool:
        """Its trainers are a guess, and that matters: a lone one without collectives is itself."""
        return self.attempt.is_guess and (len(self.trainers) > 1 or self.history.has_communication)

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        return sorted({self.hosts[rank] for rank in ranks if rank in self.hosts})

    def with_hosts(self, ranks: Iterable[int]) -> list[tuple[int, str]]:
        return [(rank, self.hosts.get(rank, "")) for rank in ranks]

    def _warm(self, times: StepTimes) -> StepTimes:
        is_whole = self.history.seen_from_start and not self.attempt.streams[0].imported
        first = self.history.trend.steps[0] if is_whole and len(times) else 0
        return times.during(slice(int(len(times) > 0 and times.steps[0] == first), None))
