"""A running job that has stopped moving, and the rank that the others wait for."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.parts import PHASES
from ticktrace_analysis.model.rank_state import RankState
from ticktrace_analysis.model.waits import (
    Wait,
    awaited_by,
    collective_name,
    open_collectives,
    waiting_in,
)
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import NO_CULPRIT, name_ranks, seconds, subject_and_verb, where

_MAX_GROUPS_COUNTED = 64

# By the culprit's state.
_ADVICE = {
    "stopped": "It has had SIGSTOP, or a debugger holds it. `kill -CONT {pid}` resumes it.",
    "finished": "Give every rank the same number of batches, or use DDP's `join`.",
    "silent": "Its host is lost or cut off, or its shipper has stopped too. Check the host.",
    "stuck": "Its open span says where. For the Python stack, run `py-spy dump --pid {pid}` on its"
    " host, or install py-spy where the shipper runs.",
}


@dataclass(kw_only=True, eq=False)
class Hang(Standstill):
    """A hang that some ranks are to blame for."""

    state: str  # "stuck", "stopped", "finished" or "silent"
    wait: Wait | None  # the collective in which others wait
    waiting: list[int]  # those others

    def summary(self, job: JobModel) -> str:
        summary = subject_and_verb(self.ranks, "has", "have")
        place = where(self.culprit)
        if self.state == "finished":
            summary += f" finished {place}"
        elif self.state == "silent":
            summary += f" gone silent {place}"
        else:
            summary += f" been {self.state} {place} for {seconds(self.timed.idle_ns)}"
        if self.wait and self.waiting:
            summary += f"; {subject_and_verb(self.waiting, 'waits', 'wait')} in `{self.wait.name}`"
        if self.culprit.stack:
            summary += f"; it is at {self.culprit.stack[0]}"
        return summary

    def advice(self, job: JobModel) -> str:
        if self.state == "stuck" and self.culprit.stack:
            return "Its stack says where."
        return _ADVICE[self.state].format(pid=self.culprit.stream.pid)

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job) | {"state": self.state}
        if self.wait and self.waiting:
            evidence |= _evidence_of_wait(self.wait)
        return evidence


@dataclass(kw_only=True, eq=False)
class HangOfAll(Standstill):
    """A hang in which no rank stands out."""

    waits: list[Wait]
    untraced: set[int]  # ranks that are waited for, and have no trace
    is_mismatch: bool  # The ranks are in different collectives.

    def summary(self, job: JobModel) -> str:
        if self.untraced:
            detail = f"{name_ranks(self.untraced)} may not have come, but there is no trace of that"
        elif self.is_mismatch:
            detail = "they wait for each other in different collectives"
        elif self.waits:
            detail = f"all have entered `{self.waits[0].name}`, and it does not complete"
        else:
            detail = f"{name_ranks([self.culprit.rank])} is {where(self.culprit)}"
        return f"{NO_CULPRIT}: no rank has moved for {seconds(self.timed.idle_ns)}; {detail}"

    def advice(self, job: JobModel) -> str:
        if self.untraced:
            return "Check that those ranks have started, and trace them too."
        if self.is_mismatch:
            return "Every rank has to make the same collectives in the same order."
        if self.waits:
            return "Check the network and the devices. `NCCL_DEBUG=INFO` names a link that fails."
        return "Look for something that all ranks use: a file system, a server, a lock."

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job) | {"state": "stuck"}
        if self.waits:
            evidence |= _evidence_of_wait(self.waits[0])
        return evidence


def _evidence_of_wait(wait: Wait) -> dict[str, Any]:
    return {
        "collective": wait.name,
        "group": wait.group,
        "seq": wait.seq,
        "ranks_waiting": len(wait.waiting),
    }


def detect(job: JobModel) -> Iterator[Standstill]:
    """Yields the hang, if a running rank has made no progress for too long."""
    states = job.rank_states
    running = [state for state in states.values() if not state.stream.has_ended]
    if not any(state.may_be_idle_for(job.hang_limit_ns) for state in running):
        return

    min_silence = min(state.silence_seconds for state in running)
    silent = {state.rank for state in running if state.is_silent(min_silence)}
    heard = {state.rank for state in running} - silent
    finished = states.keys() - heard - silent
    idle = [states[rank] for rank in heard if states[rank].idle_ns > job.hang_limit_ns]
    stopped = {state.rank for state in idle if state.is_stopped}
    stuck = {state.rank for state in idle if state.is_stuck_for(job.hang_limit_ns)}
    if not (stuck or stopped):
        return

    waits = open_collectives(job.history.groups, states)
    # A rank may wait for a message from one that the trace does not name.
    waiting_for_unknown = {rank for rank in stuck if states[rank].collectives} - waiting_in(waits)
    waiting_for_known = waiting_in(wait for wait in waits if wait.absent)
    waiting_for_workers = {rank for rank in stuck if states[rank].waits_for_worker}
    stuck_by_itself = stuck - waiting_for_unknown - waiting_for_known - waiting_for_workers
    overdue = awaited_by(stuck, waits)
    suspects_in_order = [
        ("stopped", stopped),
        ("stuck", stuck_by_itself & awaited_by(heard, waits)),
        ("stuck", stuck_by_itself - waiting_in(waits) if waiting_for_unknown else set()),
        ("finished", overdue & finished),
        ("silent", overdue & silent),
    ]
    for state, suspects in suspects_in_order:
        if suspects:
            yield _blame(job, suspects, state, waits)
            return

    last_step = max((states[rank].step for rank in finished), default=float("inf"))
    if not waits and all(states[rank].step >= last_step for rank in stuck):
        return  # Training is over, and a rank is tidying up.

    busy = heard - stuck
    if busy:  # The stuck may only be waiting for these, unless these have stepped on.
        newest_step = max(states[rank].step for rank in busy)
        left_behind = {rank for rank in stuck_by_itself if states[rank].step < newest_step - 1}
        if left_behind:
            yield _blame(job, left_behind, "stuck", waits)
        return

    if waiting_for_workers:
        return  # The others wait for these ranks, and these for a process that is no rank.

    everyone = [states[rank] for rank in sorted(stuck)]
    outliers = _outliers(job, everyone)
    if outliers:
        yield _blame(job, outliers, "stuck", waits)
    else:
        yield _blame_nobody(everyone, waits, untraced=overdue - states.keys())


def _outliers(job: JobModel, stuck: list[RankState]) -> set[int]:
    """The ranks that stand elsewhere than most, or else those that have come the least far."""
    if len(stuck) == 1:
        return {stuck[0].rank}
    locations = {state.rank: _location(job, state) for state in stuck}
    ((usual, count),) = Counter(locations.values()).most_common(1)
    if count > len(stuck) / 2:
        return {rank for rank, location in locations.items() if location != usual}
    if len({collective_name(state.collectives[0]) for state in stuck if state.collectives}) > 1:
        return set()
    progress = {state.rank: _progress(job, state) for state in stuck}
    min_progress = min(progress.values())
    behind = {rank for rank in progress if progress[rank] == min_progress}
    return behind if len(behind) <= len(stuck) / 2 else set()


def _location(job: JobModel, state: RankState) -> Hashable:
    """A value that is equal for ranks that stand at the same point of the script."""
    if not state.collectives:
        return state.step, state.position
    oldest = state.collectives[0]
    group, seq = job.history.groups.of_open_span(state.rank, oldest.args)
    return collective_name(oldest), group, seq


def _progress(job: JobModel, state: RankState) -> tuple[int, int, int]:
    """A value that is greater for a rank that has come further."""
    groups = job.history.groups.all[:_MAX_GROUPS_COUNTED]
    collectives = sum(group.finished.get(state.rank, 0) for group in groups)
    phase = PHASES.index(state.phase) if state.phase else -1
    return collectives, state.step, phase


def _blame(job: JobModel, culprits: set[int], state: str, waits: list[Wait]) -> Hang:
    for_culprits = [wait for wait in waits if wait.absent & culprits]
    of_others = [wait for wait in waits if wait.waiting - culprits]
    wait = next(iter(for_culprits + of_others), None)
    waiting = sorted(wait.waiting - culprits) if wait else []
    culprit = job.rank_states[min(culprits)]
    has_own_clock = state in ("stuck", "stopped")
    return Hang(
        culprit=culprit,
        timed=culprit if has_own_clock else job.rank_states[waiting[0]],
        ranks=sorted(culprits),
        witnesses=waiting[:1],
        state=state,
        wait=wait,
        waiting=waiting,
    )


def _blame_nobody(stuck: list[RankState], waits: list[Wait], untraced: set[int]) -> HangOfAll:
    is_anyone_absent = any(wait.absent for wait in waits)
    stand_apart = len({state.position for state in stuck}) > 1
    return HangOfAll(
        culprit=stuck[0],
        timed=stuck[0],
        witnesses=[state.rank for state in stuck[:4]],
        waits=waits,
        untraced=untraced,
        is_mismatch=is_anyone_absent or (bool(waits) and stand_apart),
    )
