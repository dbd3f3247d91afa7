"""Who waits for whom, from the collectives that are open."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState


@dataclass
class Wait:
    """One collective that ranks are in."""

    name: str
    group: str
    seq: int
    waiting: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)


def open_collectives(job: JobModel, ranks: dict[int, RankState]) -> list[Wait]:
    """On a device a collective is open until it has completed there, so a rank may have several."""
    groups, waits = job.history.groups, dict[tuple[int, int], Wait]()
    entered: dict[int, dict[int, int]] = defaultdict(dict)  # by group and rank: the newest
    for rank, standing in ranks.items():
        for span in () if standing.stream.ended else standing.collectives:
            number, seq = groups.of_open_span(rank, span.args)
            if min(number, seq) >= 0:
                wait = waits.setdefault(
                    (number, seq), Wait(span.name, groups.all[number].name, seq)
                )
                wait.waiting.add(rank)
                entered[number][rank] = max(seq, entered[number].get(rank, -1))
    world = range(min(max(s.stream.world_size for s in ranks.values()), 1 << 20))
    for (number, seq), wait in waits.items():
        group, newest = groups.all[number], entered[number]
        members = {*group.finished, *map(int, re.findall("[0-9]{1,9}", group.members))}
        members |= {*ranks, *world} if group.members == "null" else set()
        wait.absent = {
            r for r in members if max(newest.get(r, -1), group.finished.get(r, -1)) < seq
        }
    return sorted(waits.values(), key=lambda wait: (-len(wait.waiting), wait.seq))


def waiting_in(waits: Iterable[Wait]) -> set[int]:
    return {rank for wait in waits for rank in wait.waiting}


def awaited_by(ranks: set[int], waits: Iterable[Wait]) -> set[int]:
    return {rank for wait in waits if wait.waiting & ranks for rank in wait.absent}
