"""Ranks that are later than their peers: in every step, or in stalls that keep coming back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.episodes import Pattern
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import LatenessStats, LateRanks
from ticktrace_analysis.wording import PART_NAMES, describe_lateness, name_ranks, subject_and_verb
from ticktrace_schemas.rows import Array

_COMPARE_THE_OPERATORS = (
    "Nothing that was measured is against its host. `ticktrace capture` on it and on a peer shows"
    " which operators take longer."
)
_TRACE_THE_REST = (
    "Look for logging, metrics or I/O that only it does. Put `ticktrace.span` around those, or take"
    " `ticktrace capture --with-stack`."
)
_CHECK_THE_LOADER = (
    "Check the storage that it reads, the size of its samples, and its host for other load."
)
_TRACE_THE_BATCHES = (
    "Check the storage that it reads its batches from, and look for logging or I/O that only it"
    ' does. Put `ticktrace.span("data")` around the code that gets a batch, to tell these apart.'
)


@dataclass(kw_only=True, eq=False)
class Straggler(LostTime):
    """Ranks that are late in the same phase at the same time, as those of one host are."""

    kind = "straggler"

    phase: str
    stats: LatenessStats  # of the latest of them

    @property
    def ranks_waiting_for_data(self) -> list[int]:
        return self.ranks if self.phase == "data" else []

    def excess_ns(self, job: JobModel) -> Array:
        return self._in_its_steps(job.lateness.late_ns.clip(min=0), self.ranks)

    def summary(self, job: JobModel) -> str:
        share = f"{self.episode.share:.0%}"
        if self.episode.pattern != Pattern.STEADY:
            what = f"{name_ranks(self.ranks)} stalled for {share} of the time"
        elif self.holds:
            what = f"{subject_and_verb(self.ranks, 'has been', 'have been')} {share} late"
        else:
            what = f"{subject_and_verb(self.ranks, 'was', 'were')} {share} late"
        whose = "their" if len(self.ranks) > 1 else "its"
        part = PART_NAMES[self.phase]
        if self._hides_data():
            part += ", which includes getting its batches,"
        return (
            f"{what} {self.when()}: {whose} {part} takes"
            f" {self.stats.phase_ms:,.1f} ms against {self.stats.peers_phase_ms:,.1f} ms"
            " on the peers"
        )

    def advice(self, job: JobModel) -> str:
        if self._hides_data():
            return _TRACE_THE_BATCHES
        by_phase = {"other": _TRACE_THE_REST, "data": _CHECK_THE_LOADER}
        return by_phase.get(self.phase, _COMPARE_THE_OPERATORS)

    def details(self, job: JobModel) -> list[str]:
        return describe_lateness(self.stats, "It" if len(self.ranks) == 1 else "The latest of them")

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return self.stats._asdict()

    def _hides_data(self) -> bool:
        """Whether it is late outside the phases, in a job that has no loader to time."""
        return self.phase == "other" and not (self.times["data"] > 0).any()


class Stalls(Straggler):
    """One rank that has most of the stalls, in steps that are otherwise even."""


def detect(job: JobModel) -> Iterator[Straggler]:
    """Yields each set of ranks that is late step after step, and a rank that keeps stalling."""
    if not len(job.times):
        return
    for late in job.late_ranks:
        yield _describe(Straggler, job, late)
    if job.unevenness and job.unevenness.stalling_rank:
        yield _describe(Stalls, job, job.unevenness.stalling_rank)


def _describe(candidate_type: type[Straggler], job: JobModel, late: LateRanks) -> Straggler:
    ranks = job.times.ranks[late.ranks].tolist()
    peers = next(peers for peers in job.peers if late.latest in peers)
    punctual = sorted(set(job.times.ranks[peers].tolist()) - set(ranks))
    return candidate_type(
        episode=late.episode,
        times=job.times,
        ranks=ranks,
        phase=late.phase,
        witnesses=punctual[:1],
        stats=job.lateness.stats(late.episode.affected, late.latest, late.phase),
    )
