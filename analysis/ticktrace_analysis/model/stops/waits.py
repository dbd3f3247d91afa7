"""Who waits for whom, from the collectives that are open."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import Trait
from ticktrace_analysis.model.stops.calls import Call
from ticktrace_analysis.model.stops.progress import Progress
from ticktrace_analysis.model.stops.rank_state import RankState


@dataclass(eq=False)
class Wait:
    """One collective that ranks are in, and the members that have not entered it."""

    name: str
    group: str
    seq: int
    members: set[int]
    absent: set[int]
    waiting: set[int] = field(default_factory=set)


class WaitGraph:
    """The waits of the ranks that run, and of those that have ended in one."""

    def __init__(self, groups: CommunicationGroups, states: dict[int, RankState]) -> None:
        self.progress = Progress(groups, states)
        self.by_rank: dict[int, list[Wait]] = {}  # oldest first
        self.for_unknown: set[int] = set()  # ranks that wait for one which the trace does not name
        self.on_device: dict[int, Wait] = {}  # by rank: the first that a status calls pending
        self.behind_on_device: dict[int, Call] = {}  # by rank: one that only its peers completed
        self._waits: dict[tuple[int, int, str], Wait] = {}
        self._is_completed_somewhere: dict[Wait, bool] = {}

        for state in states.values():
            if state.has_waited or state.stack_sample.dump or not state.has_ended:
                self._add(state)
        # The one with the most ranks is first.
        self.all = sorted(self._waits.values(), key=lambda wait: (-len(wait.waiting), wait.seq))

    def awaited_by(self, ranks: Iterable[int]) -> set[int]:
        """The ranks that any of these waits for, directly or by way of others."""
        awaited: set[int] = set()
        followed: set[Wait] = set()
        rest = list(ranks)
        while rest:
            for wait in self.by_rank.get(rest.pop(), ()):
                if wait not in followed:
                    followed.add(wait)
                    rest += wait.absent - awaited
                    awaited |= wait.absent
        return awaited

    def waits_for_others(self, rank: int) -> bool:
        """Whether a rank is in a collective that lacks a member."""
        return any(wait.absent for wait in self.by_rank.get(rank, ()))

    def for_ranks(self, ranks: set[int]) -> Wait | None:
        """The collective that lacks one of these ranks, or else one that others are in."""
        lacking = (wait for wait in self.all if wait.absent & ranks)
        of_others = (wait for wait in self.all if wait.waiting - ranks)
        return next(lacking, None) or next(of_others, None)

    def _add(self, state: RankState) -> None:
        """Adds a rank's oldest call of each group, and its first there that lacks a member."""
        progress = self.progress
        if state.has_waited and not state.collectives:
            self.for_unknown.add(state.rank)
        waits = []
        lacks_members: dict[int, bool] = {}  # by group, for the last call that was added
        for call in state.collectives:
            is_pending = progress.is_pending(state, call)
            if is_pending is False:
                continue
            is_lacking = progress.lacks_members(call)
            if call.group_id < 0 or (call.seq < 0 and not is_lacking and not is_pending):
                self.for_unknown.add(state.rank)
                continue
            is_first = call.group_id not in lacks_members
            if not is_first and (lacks_members[call.group_id] or not is_lacking):
                continue
            lacks_members[call.group_id] = is_lacking
            waits.append(self._join(state.rank, call))
            if is_pending:
                self.on_device.setdefault(state.rank, waits[-1])
                self._compare_with_peers(state.rank, call, waits[-1])
        if waits:
            self.by_rank[state.rank] = waits

    def _join(self, rank: int, call: Call) -> Wait:
        key = call.group_id, call.seq, call.name
        if key not in self._waits:
            members = set(self.progress.entered(call.group_id))
            absent = self.progress.absent_from(call)
            group = self.progress.group_name(call)
            self._waits[key] = Wait(call.name, group, call.seq, members, absent)
        self._waits[key].waiting.add(rank)
        return self._waits[key]

    def _compare_with_peers(self, rank: int, call: Call, wait: Wait) -> None:
        """A collective that needs every member completes on all or on none."""
        if wait.absent or not call.traits & (Trait.SYNCHRONISES | Trait.ALL_TO_ALL):
            return
        if wait not in self._is_completed_somewhere:
            peers = (self.progress.has_completed(peer, call) for peer in wait.members)
            self._is_completed_somewhere[wait] = any(peers)
        if self._is_completed_somewhere[wait]:
            self.behind_on_device.setdefault(rank, call)
