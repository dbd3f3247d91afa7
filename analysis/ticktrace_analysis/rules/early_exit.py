"""Ranks that have left without an error, while the others still needed them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.rules._stopped import Demise, Standstill, Stop
from ticktrace_analysis.wording import at_call_site, name_ranks, subject_and_verb, where

_ADVICE = {
    Cause.EXITED: "Have all ranks decide together when to stop, as by an all-reduce of a flag.",
    Cause.UNEVEN_STEPS: "Give every rank the same number of batches, or use DDP's `join`. A rule"
    " that stops early has to stop them all.",
    Cause.COLLECTIVE_MISMATCH: "Every rank has to make the same collectives in the same order.",
}


@dataclass(kw_only=True, eq=False)
class EarlyExit(Stop):
    """The ranks at fault are those that have left, or else a few that went on alone."""

    leavers: list[RankState]

    def summary(self, job: JobModel) -> str:
        leaver = self.leavers[0]
        place = where(leaver)
        if leaver.stream.state == "finished" and leaver.step >= 0:
            place = f"after step {leaver.step_number}"  # Its exit has closed its last step.
        verb = "finished" if leaver.ending.exit_code is None else "exited with code 0"
        left = f"{name_ranks(state.rank for state in self.leavers)} {verb} {place}"
        parting = "" if self.cause == Cause.EXITED else self.parting(job)
        if self.wait and self.culprit is not leaver:
            entered = subject_and_verb(self.ranks, "has entered", "have entered")
            return (
                f"{entered} one `{self.wait.name}` too many{at_call_site(self.culprit)}:"
                f" {left} without it{parting}"
            )
        went_on = self.who_waits(job) or ", while the others went on"
        return f"{left}{at_call_site(leaver)}{went_on}{parting}"

    def advice(self, job: JobModel) -> str:
        return _ADVICE[self.cause]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job)
        if self.culprit is self.leavers[0]:
            evidence |= {"state": "finished", "exit_code": 0}
        return evidence if self.cause == Cause.EXITED else evidence | self.parted_in_step(job)


@dataclass(kw_only=True, eq=False)
class HangAfterExit(EarlyExit, Standstill):
    """The others still wait."""


@dataclass(kw_only=True, eq=False)
class DeathAfterExit(EarlyExit, Demise):
    """A rank has called `exit`, or the others have failed for want of it."""


def detect(job: JobModel) -> Iterator[EarlyExit]:
    """Yields the ranks that have ended with code 0, and that others wait for in vain."""
    states = job.rank_states
    left = {
        rank for rank, state in states.items() if state.stream.has_ended and not state.has_failed
    }
    if not left or job.stoppage.is_from_dumps:
        return
    if len(left) == len(states):
        yield from _cut_short(job)
        return
    awaited = job.stoppage.waits.awaited_by(job.stoppage.held_up) & left
    wait = job.stoppage.waits.for_ranks(awaited)
    if not (awaited and wait):
        yield from _cut_short(job)
        return

    earliest_step = min(states[rank].step for rank in awaited)
    leavers = [states[rank] for rank in sorted(awaited) if states[rank].step == earliest_step]
    waiter = states[min(wait.waiting)]
    if leavers[0].ending.exit_code is not None:
        cause = Cause.EXITED
    elif earliest_step < 0:
        cause = Cause.EXITED if waiter.step < 0 else Cause.UNEVEN_STEPS
    else:
        cause = Cause.UNEVEN_STEPS if earliest_step < waiter.step else Cause.COLLECTIVE_MISMATCH

    # Where most have simply come to the end of the script, the few that go on are at fault.
    has_stepped = earliest_step >= 0 and leavers[0].ending.exit_code is None
    is_one_too_many = has_stepped and len(wait.absent & left) > len(wait.members) / 2
    culprits = [states[rank] for rank in sorted(wait.waiting)] if is_one_too_many else leavers
    fields: dict[str, Any] = {
        "culprit": culprits[0],
        "ranks": [state.rank for state in culprits],
        "leavers": leavers,
        "wait": wait,
        "peers_step": waiter.step,
        "cause": cause,
    }
    is_death = job.stoppage.failed or cause == Cause.EXITED
    yield DeathAfterExit(**fields) if is_death else HangAfterExit(timed=waiter, **fields)


def _cut_short(job: JobModel) -> Iterator[EarlyExit]:
    """Yields the ranks that have called `os._exit(0)` at an earlier step than the others'."""
    newest_step = max(state.step for state in job.rank_states.values())
    leavers = [
        state
        for state in job.rank_states.values()
        if state.stream.state == "dead" and not state.has_failed and state.step < newest_step
    ]
    if leavers:
        ranks = [state.rank for state in leavers]
        yield DeathAfterExit(culprit=leavers[0], ranks=ranks, leavers=leavers, cause=Cause.EXITED)
