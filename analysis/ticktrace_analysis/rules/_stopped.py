"""What the rules about hangs and deaths share."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.parting import Parting
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.model.stops.waits import Wait
from ticktrace_analysis.rules import _endings
from ticktrace_analysis.wording import duration, subject_and_verb

HANG_WITHOUT_BLAME = "a trainer has stood still"
DEATH_WITHOUT_BLAME = "a trainer was killed or has crashed"
_MAX_STACKS = 4


@dataclass(kw_only=True, eq=False)
class Stop(Candidate):
    """Training has stopped, at the step in which `culprit` stands."""

    tier: ClassVar[Tier] = Tier.STOPPED

    culprit: RankState  # the first of the ranks at fault, or else of those that stand still
    wait: Wait | None = None  # the collective in which others wait
    peers_step: int = -1  # the place of the step in which others wait, if their calls differ
    severity: str = "critical"

    def __post_init__(self) -> None:
        self.phase = self.culprit.phase
        step = self.culprit.step
        if step >= 0:
            self.steps = step, step
            self.example = max(step - 2, 0), step + 1
        if not self.witnesses:
            self.witnesses = self.waiting[:1]

    @property
    def waiting(self) -> list[int]:
        """The ranks that wait in `wait`, and are not at fault."""
        return sorted(self.wait.waiting - set(self.ranks)) if self.wait else []

    def who_waits(self, job: JobModel) -> str:
        """The end of a summary, such as "; ranks 0-1 timed out in `barrier`", or nothing."""
        if not (self.wait and self.waiting):
            return ""
        states = [job.rank_states[rank] for rank in self.waiting]
        verbs = _endings.verbs_for_waiting(states)
        return f"; {subject_and_verb(self.waiting, *verbs)} in `{self.wait.name}`"

    def parting(self, job: JobModel) -> str:
        """The end of a summary that says in which step the culprit first differed, or nothing."""
        parting = self._earlier_parting(job)
        if not parting:
            return ""
        return (
            f". Their sequences first parted in step {job.history.order.number(parting.step)},"
            f" where rank {self.culprit.rank} had {parting.difference}"
        )

    def parted_in_step(self, job: JobModel) -> dict[str, int]:
        """The evidence for `parting`. Without an earlier difference, it is the culprit's step."""
        parting = self._earlier_parting(job)
        place = parting.step if parting else self.culprit.step
        if not parting and self.cause == Cause.UNEVEN_STEPS:
            place = max(place, self.peers_step)
        return {"parted_in_step": job.history.order.number(place)} if place >= 0 else {}

    def details(self, job: JobModel) -> list[str]:
        """The culprit's process and how it has ended, and the collective that others are in."""
        return self.process_details() + self.wait_details()

    def process_details(self) -> list[str]:
        """Which process to look at, if any is at fault, and what is known of its end."""
        culprit = self.culprit
        if culprit.stack_sample.dump or not self.ranks:
            return _endings.details(culprit)
        ended = _endings.how_it_ended(culprit)
        process = f"Rank {culprit.rank} is process {culprit.stream.pid}"
        return [
            f"{process}, which {ended}." if ended else f"{process}.",
            *_endings.details(culprit),
        ]

    def wait_details(self) -> list[str]:
        """The collective that ranks wait in."""
        if not (self.wait and self.waiting):
            return []
        number = f"number {self.wait.seq}" if self.wait.seq >= 0 else "a call"
        return [f"The awaited `{self.wait.name}` is {number} of the group `{self.wait.group}`."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        """What is known of the culprit's process, of the wait for it, and of all ranks' stacks."""
        culprit = self.culprit
        span = culprit.innermost_span
        evidence: dict[str, Any] = {"open_span": span.name if span else None}
        if not culprit.stack_sample.dump:
            evidence["pid"] = culprit.stream.pid
        evidence |= _endings.evidence(culprit)
        if culprit.stack:
            evidence |= {"call_site": culprit.call_site, "stack": culprit.stack}
        if self.wait and self.waiting:
            evidence |= {
                "collective": self.wait.name,
                "group": self.wait.group,
                "seq": self.wait.seq,
                "ranks_waiting": len(self.wait.waiting),
            }
        stacks = self._stacks(job)
        return evidence | {"stacks": stacks} if stacks else evidence

    def _earlier_parting(self, job: JobModel) -> Parting | None:
        """The counts of the last step are cut short by the stop itself."""
        if not self.ranks:
            return None
        parting = job.history.partings.of(self.culprit.rank)
        if parting and parting.step < self.culprit.step:
            return parting
        has_skipped = 0 <= self.peers_step < self.culprit.step and self.cause != Cause.UNEVEN_STEPS
        return Parting(self.peers_step, "fewer collectives") if has_skipped else None

    def _stacks(self, job: JobModel) -> list[dict[str, Any]]:
        """Ranks with equal stacks together: those at fault first, and then the fewest."""
        ranks_by_stack = defaultdict(list)
        for rank, state in job.rank_states.items():
            if state.stack:
                ranks_by_stack[tuple(state.stack)].append(rank)
        at_fault = set(self.ranks)
        ordered = sorted(
            ranks_by_stack.items(), key=lambda item: (at_fault.isdisjoint(item[1]), len(item[1]))
        )
        if len(ordered) > _MAX_STACKS:  # The last is that of the most ranks.
            ordered = [*ordered[: _MAX_STACKS - 1], ordered[-1]]
        return [{"ranks": ranks, "stack": stack} for stack, ranks in ordered]


@dataclass(kw_only=True, eq=False)
class Standstill(Stop):
    """A stop in which ranks made no progress while they lived."""

    kind = "hang"
    summary_without_blame = HANG_WITHOUT_BLAME

    timed: RankState  # the rank on whose clock it has lasted

    def __post_init__(self) -> None:
        super().__post_init__()
        self.since_ns = self.timed.progress_ns
        self.has_ended_job = self.timed.has_failed

    @property
    def stood_still_ns(self) -> float:
        return 0 if self.is_from_dump else self.timed.idle_ns

    @property
    def is_from_dump(self) -> bool:
        """Whether it is read from dumps, which do not say for how long it has lasted."""
        return self.timed.stack_sample.dump

    def details(self, job: JobModel) -> list[str]:
        details = super().details(job)
        cpu_percent = self.culprit.stack_sample.cpu_percent
        if cpu_percent is not None:
            details.append(f"Rank {self.culprit.rank} used {cpu_percent}% of a core meanwhile.")
        return self.time_details(job) + details

    def time_details(self, job: JobModel) -> list[str]:
        """For how long it has lasted, beside the usual step."""
        if self.is_from_dump:
            return []
        stood = f"The job stood still for {duration(self.timed.idle_ns)}"
        usual_ns = job.history.usual_step_ns
        return [f"{stood}, where a step takes {duration(usual_ns)}." if usual_ns else f"{stood}."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence: dict[str, Any] = {"state": "stuck"}
        if self.culprit.has_failed:
            evidence["state"] = (
                self.culprit.stream.state if self.culprit.stream.has_died else "ended"
            )
        if not self.is_from_dump:
            evidence["idle_seconds"] = round(self.timed.idle_ns / 1e9, 1)
            evidence["usual_step_seconds"] = round(job.history.usual_step_ns / 1e9, 3)
        if self.culprit.stack_sample.cpu_percent is not None:
            evidence["cpu_percent"] = self.culprit.stack_sample.cpu_percent
        return evidence | super().evidence(job)


@dataclass(kw_only=True, eq=False)
class Demise(Stop):
    """A stop in which the ranks at fault are gone."""

    kind = "dead"
    summary_without_blame = DEATH_WITHOUT_BLAME

    def __post_init__(self) -> None:
        super().__post_init__()
        self.since_ns = self.culprit.end_ns

    def details(self, job: JobModel) -> list[str]:
        details = super().details(job)
        gone = len(job.stoppage.failed)
        return [*details, f"In all, {gone:,} ranks are gone."] if gone > 1 else details

    def evidence(self, job: JobModel) -> dict[str, Any]:
        state = self.culprit.stream.state
        if self.culprit.ending.exception:  # The process may linger.
            state = "failed"
        return {"state": state, **super().evidence(job), "ranks_gone": len(job.stoppage.failed)}
