"""How far each rank has come in each group: what it has enqueued, and what it has completed."""

import re
from collections import defaultdict
from functools import cached_property

from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.stops.calls import Call
from ticktrace_analysis.model.stops.rank_state import RankState

_MAX_WORLD_SIZE = 1 << 20


class Progress:
    """Sequence numbers by group and rank.

    On a device the hosts run ahead, and learn late of what has completed. So a rank has *entered*
    what it has enqueued, and only Flight Recorder's status says what is really pending.
    """

    def __init__(self, groups: CommunicationGroups, states: dict[int, RankState]) -> None:
        self._groups = groups
        self._states = states
        self._entered: dict[int, dict[int, int]] = {}  # by group and rank
        self._least_entered: dict[int, int] = {}  # by group

        # By group and rank.
        self._newest_open: dict[int, dict[int, int]] = defaultdict(dict)
        self._first_later: dict[int, dict[int, int]] = defaultdict(dict)  # than its moment
        for rank, state in states.items():
            for call in state.entered:
                newest = self._newest_open[call.group_id]
                newest[rank] = max(call.seq, newest.get(rank, -1))
            if state.moment:
                for call in state.last_calls:
                    if call.span.start_ns > state.moment.start_ns:
                        self._first_later[call.group_id].setdefault(rank, call.seq)

    def group_name(self, call: Call) -> str:
        """The name of a call's group."""
        return self._groups.all[call.group_id].name

    def entered(self, group_id: int) -> dict[int, int]:
        """For each member of a group, the number of the last call that it has entered, or -1."""
        if group_id not in self._entered:
            self._entered[group_id] = {
                rank: self._last_entered(group_id, rank) for rank in self._members(group_id)
            }
            self._least_entered[group_id] = min(self._entered[group_id].values(), default=-1)
        return self._entered[group_id]

    def lacks_members(self, call: Call) -> bool:
        """Whether `absent_from` has any. It takes no time in a large group."""
        if call.group_id < 0 or call.seq < 0:
            return bool(self.absent_from(call))
        self.entered(call.group_id)
        return self._least_entered[call.group_id] < call.seq

    def absent_from(self, call: Call) -> set[int]:
        """The members that have not entered this call."""
        if call.group_id < 0:
            return set()
        entered = self.entered(call.group_id)
        if call.seq >= 0:
            return {rank for rank, seq in entered.items() if seq < call.seq}
        # A dump does not number messages.
        is_pair = len(entered) == 2 and self._groups.all[call.group_id].members.startswith("[")
        return entered.keys() - self._newest_open[call.group_id].keys() if is_pair else set()

    def is_pending(self, state: RankState, call: Call) -> bool | None:
        """Whether a call that shows as open is yet to complete. None if no status says."""
        if state.stack_sample.dump:
            return True
        if call.group_id < 0:
            return None
        completed = state.stack_sample.completed.get(self.group_name(call))
        return None if completed is None else call.seq > completed

    def has_completed(self, rank: int, call: Call) -> bool:
        """Whether a rank is known to have seen this call through."""
        state = self._states.get(rank)
        if not state or call.seq < 0:
            return False
        # A call that has failed is finished too.
        finished = (
            -1 if state.has_waited else self._groups.all[call.group_id].finished.get(rank, -1)
        )
        return max(finished, self._status(call.group_id, rank)) >= call.seq

    def _last_entered(self, group_id: int, rank: int) -> int:
        if rank in self._first_later[group_id]:
            return self._first_later[group_id][rank] - 1
        finished = self._groups.all[group_id].finished.get(rank, -1)
        newest_open = self._newest_open[group_id].get(rank, -1)
        return max(finished, newest_open, self._status(group_id, rank), self._met(group_id, rank))

    def _status(self, group_id: int, rank: int) -> int:
        """The last call that a rank has completed, by Flight Recorder's status."""
        state = self._states.get(rank)
        if not state or group_id in self._groups_with_messages:
            return -1
        return state.stack_sample.completed.get(self._groups.all[group_id].name, -1)

    def _met(self, group_id: int, rank: int) -> int:
        """The last meeting of start-up that a rank has left behind. Only its spans say."""
        state = self._states.get(rank)
        if (
            not state
            or self._groups.all[group_id].finished
            or self._newest_open[group_id].get(rank, -1) >= 0
        ):
            return -1
        return max((call.seq for call in state.last_calls if call.group_id == group_id), default=-1)

    @cached_property
    def _groups_with_messages(self) -> set[int]:
        """Messages write numbers of their own into a group's status, which a dump cannot undo."""
        dumps = (state for state in self._states.values() if state.stack_sample.dump)
        calls = (call for state in dumps for call in state.last_calls)
        return {call.group_id for call in calls if call.arguments.has_messages}

    def _members(self, group_id: int) -> set[int]:
        group = self._groups.all[group_id]
        seen = {*group.finished, *self._newest_open[group_id]}
        if group.members == "null":
            return self._world | seen
        return seen | set(map(int, re.findall("[0-9]{1,9}", group.members)))

    @cached_property
    def _world(self) -> set[int]:
        world_size = max(state.stream.world_size for state in self._states.values())
        return {*self._states, *range(min(world_size, _MAX_WORLD_SIZE))}
