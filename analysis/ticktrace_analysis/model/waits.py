"""Who waits for whom, from the collectives that are open."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ticktrace_analysis.model.groups import CommunicationGroup, CommunicationGroups
from ticktrace_analysis.model.parts import WAIT_PREFIX
from ticktrace_analysis.model.rank_state import RankState
from ticktrace_schemas.status import OpenSpan

_MAX_WORLD_SIZE = 1 << 20


@dataclass
class Wait:
    """One collective that ranks are in, and the members that have not entered it."""

    name: str
    group: str
    seq: int
    waiting: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)


def open_collectives(groups: CommunicationGroups, states: dict[int, RankState]) -> list[Wait]:
    """The collectives that running ranks are in, the one with the most ranks first.

    On a device a collective is open until it has completed there, so a rank may be in several.
    """
    waits: dict[tuple[int, int], Wait] = {}  # by group and sequence number
    newest_open: dict[int, dict[int, int]] = defaultdict(dict)  # by group and rank
    for rank, state in states.items():
        if state.stream.has_ended:
            continue
        for span in state.entered:
            group_id, seq = groups.of_open_span(rank, span.args)
            if group_id < 0 or seq < 0:
                continue
            newest_open[group_id][rank] = max(seq, newest_open[group_id].get(rank, -1))
            if span in state.collectives:
                wait = Wait(collective_name(span), groups.all[group_id].name, seq)
                waits.setdefault((group_id, seq), wait).waiting.add(rank)

    world_size = min(max(state.stream.world_size for state in states.values()), _MAX_WORLD_SIZE)
    world = {*states, *range(world_size)}
    for (group_id, seq), wait in waits.items():
        group = groups.all[group_id]
        for rank in _members(group, world):
            newest_entered = max(newest_open[group_id].get(rank, -1), group.finished.get(rank, -1))
            if newest_entered < seq:
                wait.absent.add(rank)
    return sorted(waits.values(), key=lambda wait: (-len(wait.waiting), wait.seq))


def collective_name(span: OpenSpan) -> str:
    """The name of the collective that this span is, or waits for."""
    return span.name.removeprefix(WAIT_PREFIX)


def _members(group: CommunicationGroup, world: set[int]) -> set[int]:
    if group.members == "null":
        return world | group.finished.keys()
    listed = map(int, re.findall("[0-9]{1,9}", group.members))
    return {*group.finished, *listed}


def waiting_in(waits: Iterable[Wait]) -> set[int]:
    """The ranks that are in any of these collectives."""
    return {rank for wait in waits for rank in wait.waiting}


def awaited_by(ranks: set[int], waits: Iterable[Wait]) -> set[int]:
    """The ranks that any of these ranks waits for."""
    return {rank for wait in waits if wait.waiting & ranks for rank in wait.absent}
