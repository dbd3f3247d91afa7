"""Ranks that were killed or have crashed. The first to go takes the others with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState
from ticktrace_analysis.rules._stopped import Stop
from ticktrace_analysis.wording import NO_CULPRIT, name_ranks, subject_and_verb, where

# The shipper looks at its rings in rounds that are further apart than this.
_SAME_MOMENT_NS = 20_000_000


@dataclass(kw_only=True, eq=False)
class Death(Stop):
    """The first ranks that were killed, or that ended with an exception."""

    kind = "dead"
    summary_without_blame = "a trainer was killed or has crashed"

    ranks_gone: int
    is_whole_job: bool  # All ranks went at the same moment.

    @property
    def was_killed(self) -> bool:
        return self.culprit.stream.state == "dead"

    def summary(self, job: JobModel) -> str:
        place = where(self.culprit)
        if self.was_killed:
            summary = f"{subject_and_verb(self.ranks, 'was killed', 'were killed')} {place}"
        elif self.culprit.innermost_span or self.culprit.step < 0:
            summary = f"{name_ranks(self.ranks)} crashed {place}"
        else:  # An exception closes every span on its way out.
            summary = f"{name_ranks(self.ranks)} crashed in or {place}"
        if self.is_whole_job:
            return f"{NO_CULPRIT}: {summary}, all at once"
        followers = self.ranks_gone - len(self.ranks)
        return f"{summary}, and {followers} more followed" if followers else summary

    def advice(self, job: JobModel) -> str:
        if not self.was_killed:
            return "Its standard error has the traceback."
        if self.is_whole_job:
            return "The job was cancelled, or lost its host."
        return (
            "Look for the out-of-memory killer (`dmesg`, or OOMKilled on the pod), an eviction,"
            " or a crash in native code."
        )

    def evidence(self, job: JobModel) -> dict[str, Any]:
        span = self.culprit.innermost_span
        return {
            "state": self.culprit.stream.state,
            "open_span": span.name if span else None,
            "pid": self.culprit.stream.pid,
            "ranks_gone": self.ranks_gone,
        }


@dataclass(kw_only=True, eq=False)
class EarlyExit(Stop):
    """Ranks that exited while the others went on, and then died waiting for them."""

    kind = "dead"
    summary_without_blame = Death.summary_without_blame

    ranks_gone: int

    def summary(self, job: JobModel) -> str:
        has_stepped = self.culprit.step >= 0
        place = f"in or {where(self.culprit)}" if has_stepped else "before the first step"
        return (
            f"{name_ranks(self.ranks)} exited {place} while the job went on, and"
            f" {self.ranks_gone} more followed"
        )

    def advice(self, job: JobModel) -> str:
        return "Look for a `sys.exit` that only it reaches, and give every rank as many batches."

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"state": "finished", "pid": self.culprit.stream.pid, "ranks_gone": self.ranks_gone}


def detect(job: JobModel) -> Iterator[Stop]:
    """Yields the ranks that went first, if any rank has died."""
    gone = job.dead_ranks
    if not gone:
        return
    earliest_ns = min(state.stream.seen_ns for state in gone)
    until_ns = earliest_ns + _SAME_MOMENT_NS
    first = [state for state in gone if state.stream.seen_ns <= until_ns]
    # A peer of a dead rank is waiting for it, or has had an exception from its collective.
    first = [state for state in first if state.stream.state == "dead"] or first
    first = [state for state in first if not state.collectives] or first

    leavers = _left_before(job, first[0], until_ns)
    if leavers:
        yield _early_exit(leavers, gone)
        return
    ranks = [state.rank for state in first]
    survivors = sorted(job.rank_states.keys() - set(ranks))
    yield Death(
        culprit=first[0],
        ranks=ranks,
        since_ns=earliest_ns,
        phase=first[0].phase,
        witnesses=survivors[:1],
        ranks_gone=len(gone),
        is_whole_job=len(ranks) > 1 and not survivors,
    )


def _early_exit(leavers: list[RankState], gone: list[RankState]) -> EarlyExit:
    earliest_step = min(state.step for state in leavers)
    first = [state for state in leavers if state.step == earliest_step]
    return EarlyExit(
        culprit=first[0],
        ranks=[state.rank for state in first],
        since_ns=first[0].stream.seen_ns,
        witnesses=[gone[0].rank],
        ranks_gone=len(gone),
    )


def _left_before(job: JobModel, victim: RankState, until_ns: int) -> list[RankState]:
    """The ranks that had exited by then, while the victim went on to wait for them.

    `sys.exit` looks like the script's end, whatever its code.
    """
    return [
        state
        for state in job.rank_states.values()
        if state.stream.state == "finished" and state.stream.seen_ns <= until_ns
        if _is_behind(job, state, victim)
    ]


def _is_behind(job: JobModel, leaver: RankState, victim: RankState) -> bool:
    """Whether the victim has come to a collective that the leaver never entered."""
    leads = [
        group.finished[victim.rank] - group.finished[leaver.rank]
        for group in job.history.groups.all
        if victim.rank in group.finished and leaver.rank in group.finished
    ]
    if not leads or min(leads) < 0:  # It may have left because its own collective failed.
        return False
    return max(leads) > 0 or bool(victim.collectives)
