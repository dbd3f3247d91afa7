"""Where all ranks stand, and which of them have failed, stand still or are at work."""

from collections.abc import Mapping
from functools import cached_property

from ticktrace._shared import notes_file
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.model.stops.rewinding import rewind
from ticktrace_analysis.model.stops.waits import WaitGraph
from ticktrace_schemas.status import StreamStatus

_MAX_START_SPREAD_NS = 60 * 10**9  # A process that ended longer before the rest began is no peer.


class Stoppage:
    """What the rules about hangs and deaths share. A healthy job needs next to none of it."""

    def __init__(
        self,
        attempt: Attempt,
        history: History,
        silence_seconds: Mapping[str, float] | None,
        hang_limit_ns: float,
    ) -> None:
        self._history = history
        self._hang_limit_ns = hang_limit_ns
        self.states: dict[int, RankState] = {}  # by rank, in order
        self.is_from_dumps = False
        if silence_seconds is None:
            return

        def state_of(stream: StreamStatus) -> RankState:
            return RankState(stream, history, silence_seconds)

        traced = [stream for stream in attempt.trainers if not stream.imported]
        states = [
            *(each for each in map(state_of, _not_joined(attempt, history)) if each.is_starting),
            *map(state_of, traced),
        ]
        if not states:  # Any other imported file ends where its profiler stopped.
            states = [state for state in map(state_of, attempt.trainers) if state.stack_sample.dump]
            self.is_from_dumps = bool(states)
        by_rank = {state.rank: state for state in states}  # Of two, the later one counts.
        self.states = rewind(dict(sorted(by_rank.items())), history.groups, hang_limit_ns)

    @cached_property
    def waits(self) -> WaitGraph:
        """Who waits for whom."""
        return WaitGraph(self._history.groups, self.states)

    @cached_property
    def failed(self) -> list[RankState]:
        """The ranks that have raised, crashed, exited with an error or been sent a fatal signal."""
        return [state for state in self.states.values() if state.has_failed]

    @cached_property
    def first_timeout_ns(self) -> int | None:
        """When a collective first gave up waiting."""
        return min(
            (state.end_ns for state in self.failed if self._has_timed_out(state)), default=None
        )

    @property
    def has_timed_out(self) -> bool:
        """Whether a collective has given up waiting, however soon."""
        return self.first_timeout_ns is not None

    @cached_property
    def silent(self) -> set[int]:
        """The running ranks whose heartbeats have stopped, and not after a signal to end."""
        running = [state for state in self.states.values() if not state.stream.has_ended]
        min_silence = min((state.silence_seconds for state in running), default=0)
        if self.failed:
            min_silence = 0
        unsignalled = (state for state in running if not state.caught_signal)
        return {state.rank for state in unsignalled if state.is_silent(min_silence)}

    @cached_property
    def idle(self) -> list[RankState]:
        """The ranks that stand still for as long as a hang takes, or did so until the job ended."""
        if self.is_from_dumps:
            return [state for state in self.states.values() if state.entered]
        limit_ns = self._hang_limit_ns
        return [
            state
            for state in self.states.values()
            if state.moment or (not state.stream.has_ended and state.may_be_idle_for(limit_ns))
            if state.idle_ns > limit_ns and state.rank not in self.silent
        ]

    @cached_property
    def held_up(self) -> set[int]:
        """The ranks that are idle beyond any allowance, or that have ended in a wait."""
        if self.is_from_dumps:
            return {state.rank for state in self.idle}
        stuck = {
            state.rank
            for state in self.idle
            if state.is_stuck_for(self._hang_limit_ns) and state.stream.role == "trainer"
        }
        return stuck | {state.rank for state in self.failed if state.has_waited}

    @cached_property
    def busy(self) -> set[int]:
        """The ranks that are at work, or were until they were ended."""
        not_left = {
            rank for rank, state in self.states.items() if state.has_failed or not state.has_ended
        }
        return not_left - self.held_up - self.silent

    @cached_property
    def is_tidying_up(self) -> bool:
        """Whether training is over: some ranks have finished, and the rest have come as far."""
        finished = [s for s in self.states.values() if s.stream.has_ended and not s.has_failed]
        if not finished or self.waits.all:
            return False
        last_step = max(state.step for state in finished)
        return all(self.states[rank].step >= last_step for rank in self.held_up)

    def has_hung(self, state: RankState) -> bool:
        """Whether a rank's wait counts as a hang: by its length, by a timeout, or in a dump."""
        return state.idle_ns > self._hang_limit_ns or self.has_timed_out or self.is_from_dumps

    def _has_timed_out(self, state: RankState) -> bool:
        exception = state.ending.exception
        if not state.has_waited or state.termination:
            return False
        if exception and exception.kind:
            return exception.kind == notes_file.TIMEOUT
        # NCCL's watchdog aborts, and a script's own collective may raise anything.
        return state.ending.signal == "SIGABRT" or state.stream.state == "failed"


def _not_joined(attempt: Attempt, history: History) -> list[StreamStatus]:
    """The processes that may be ranks on their way to training, while no step has been made."""
    if history.last_step:
        return []
    trainers = attempt.trainers_by_rank()
    since_ns = (
        min((each.started_ns for each in trainers.values()), default=0) - _MAX_START_SPREAD_NS
    )
    return [
        stream
        for stream in attempt.streams
        if stream.role == "worker" and not stream.imported and stream.rank not in trainers
        if stream.world_size == attempt.world_size and stream.seen_ns >= since_ns
    ]
