"""Ranks that wait for each other in a cycle."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.model.stops.waits import Wait
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import NO_CULPRIT, at_call_site, name_ranks, where

_MAX_LINKS_TOLD = 6


class Link(NamedTuple):
    """One rank of a cycle, and the collective in which it waits for the next."""

    state: RankState
    wait: Wait
    awaited: int


@dataclass(kw_only=True, eq=False)
class Deadlock(Standstill):
    """A cycle of waits. A rank is at fault if it has changed its order, or stands against most."""

    cause: Cause = Cause.DEADLOCK

    cycle: list[Link]
    has_changed_order: bool

    def summary(self, job: JobModel) -> str:
        links = [
            f"rank {link.state.rank} waits in `{link.wait.name}` for rank {link.awaited}"
            for link in self.cycle[:_MAX_LINKS_TOLD]
        ]
        if len(self.cycle) > _MAX_LINKS_TOLD:
            links.append(f"and so on through {len(self.cycle)} ranks")
        cycle = f"a deadlock, as {', '.join(links)}"
        if not self.ranks:
            return f"{NO_CULPRIT}: ranks wait for each other in different collectives; {cycle}"
        how = "changed the order of its calls" if self.has_changed_order else "went another way"
        place = where(self.culprit) + at_call_site(self.culprit)
        return f"{name_ranks(self.ranks)} {how}, and is {place}: {cycle}"

    def advice(self, job: JobModel) -> str:
        return (
            "Ranks have to use their groups in the same order, and every send needs its receive"
            " posted. `batch_isend_irecv` posts both at once."
        )

    def evidence(self, job: JobModel) -> dict[str, Any]:
        cycle = [
            {
                "rank": link.state.rank,
                "operation": link.wait.name,
                "group": link.wait.group,
                "waits_for": link.awaited,
                "call_site": link.state.call_site,
            }
            for link in self.cycle
        ]
        return super().evidence(job) | {"cycle": cycle}


def detect(job: JobModel) -> Iterator[Deadlock]:
    """Yields a cycle among ranks that have long waited. No allowance excuses it."""
    idle = {state.rank for state in job.stoppage.idle} | job.stoppage.held_up
    if not idle:
        return
    # The launcher may have ended the rest before they had waited as long.
    if job.stoppage.has_timed_out:
        idle |= job.stoppage.waits.by_rank.keys()
    blocking = {rank: wait for rank in sorted(idle) if (wait := _blocking_wait(job, rank))}
    cycle = _find_cycle(job, blocking)
    if not cycle:
        return
    waits = {link.wait for link in cycle}
    involved = [job.rank_states[rank] for wait in waits for rank in wait.waiting]
    changed = {state.rank for state in involved if _has_changed_order(state)}
    if len(changed) > len(involved) / 2:
        changed = set()
    culprits = sorted(changed or _minority(waits))
    first = job.rank_states[culprits[0]] if culprits else cycle[0].state
    yield Deadlock(
        culprit=first,
        timed=cycle[0].state,
        ranks=culprits,
        witnesses=[link.state.rank for link in cycle if link.state.rank not in culprits][:4],
        cycle=cycle,
        has_changed_order=bool(changed),
    )


def _blocking_wait(job: JobModel, rank: int) -> Wait | None:
    """The wait that holds a rank up, if that lacks a member. Later ones only queue behind it."""
    waits = job.stoppage.waits.by_rank.get(rank, [])
    if rank in job.stoppage.waits.on_device:
        waits = [job.stoppage.waits.on_device[rank]]
    return next((wait for wait in waits if wait.absent), None)


def _find_cycle(job: JobModel, blocking: dict[int, Wait]) -> list[Link]:
    # Waits that lead only out of the graph are taken away, until every path goes round.
    waits = set(blocking.values())
    while ends := {w for w in waits if not any(blocking.get(rank) in waits for rank in w.absent)}:
        waits -= ends
    rank = min((rank for rank, wait in blocking.items() if wait in waits), default=None)
    path: dict[int, Link] = {}
    while rank is not None and rank not in path:
        wait = blocking[rank]
        awaited = min(each for each in wait.absent if blocking.get(each) in waits)
        path[rank] = Link(job.rank_states[rank], wait, awaited)
        rank = awaited
    links = list(path.values())
    return links[list(path).index(rank) :] if rank is not None else []


def _has_changed_order(state: RankState) -> bool:
    """Whether it has made this call before, but never after the call that it has just made."""
    calls = [call for call in state.last_calls if call.span.start_ns <= state.progress_ns]
    pairs = list(pairwise((call.name, call.group_id) for call in calls))
    if not pairs:
        return False
    *earlier, (before, blocked) = pairs
    usually_before = {first for first, second in earlier if second == blocked}
    return bool(usually_before) and before not in usually_before


def _minority(waits: set[Wait]) -> set[int]:
    """The ranks of the other collectives, if one has more than half of all."""
    everyone = {rank for wait in waits for rank in wait.waiting}
    largest = max(waits, key=lambda wait: len(wait.waiting))
    return everyone - largest.waiting if len(largest.waiting) > len(everyone) / 2 else set()
