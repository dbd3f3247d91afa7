"""The hangs that the job has come out of: steps that took as long as a hang does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.job import JobModel, hang_limit_ns
from ticktrace_analysis.wording import NO_CULPRIT, PART_NAMES, name_ranks, seconds
from ticktrace_schemas.rows import Array

_NEIGHBOURS = 5
_MAX_HANGS = 8  # the longest, of those in one look


@dataclass(kw_only=True, eq=False)
class PastHang(Candidate):
    """One step in which a rank held the job up, or in which the whole job stood still."""

    kind = "hang"
    tier = Tier.STOPPED
    summary_without_blame = "a trainer has stood still"

    step_number: int
    idle_ns: float
    holds: bool = False

    @property
    def stood_still_ns(self) -> float:
        return self.idle_ns

    def summary(self, job: JobModel) -> str:
        what = f"{NO_CULPRIT}: the job stood still"
        if self.phase:
            what = f"{name_ranks(self.ranks)}, in its {PART_NAMES[self.phase]}, held the job up"
        outcome = "the job ended" if self.has_ended_job else "went on"
        return f"{what} for {seconds(self.idle_ns)} in step {self.step_number}, and then {outcome}"

    def advice(self, job: JobModel) -> str:
        return (
            "Look in the hosts' logs at that time for a file system, network or device that"
            " stalled. If it was a checkpoint or an evaluation, put a span of that name around it."
        )

    def details(self, job: JobModel) -> list[str]:
        return []  # The summary says it all.

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "state": "ended" if self.has_ended_job else "recovered",
            "idle_seconds": round(self.idle_ns / 1e9, 1),
        }


def detect(job: JobModel) -> Iterator[PastHang]:
    """Yields the steps that a rank has held up, or in which all stood still, as long as a hang."""
    times = job.times
    if not len(times):
        return
    usual_ns = float(np.median(times.step_ns))
    limit_ns = hang_limit_ns(usual_ns)

    late_ns = job.lateness.late_ns
    latest_ns = late_ns.max(axis=1)
    is_held_up = latest_ns >= limit_ns
    idle_ns = np.where(is_held_up, latest_ns, times.step_ns - usual_ns)
    # The other ranks may wait for it in the step before or after its own.
    idle_ns[1:][is_held_up[:-1] & ~is_held_up[1:]] = 0
    idle_ns[:-1][is_held_up[1:] & ~is_held_up[:-1]] = 0
    long_steps = np.flatnonzero(idle_ns >= limit_ns)
    longest = long_steps[np.argsort(-idle_ns[long_steps])[:_MAX_HANGS]].tolist()
    for step in longest:
        if not is_held_up[step] and _is_like_its_neighbours(times.step_ns, step):
            continue
        hang = _hang_in(job, step, float(idle_ns[step]))
        if is_held_up[step]:
            rank = int(late_ns[step].argmax())
            hang.ranks = [int(times.ranks[rank])]
            hang.phase = job.lateness.phase(np.array([step]), rank)
        yield hang


def _is_like_its_neighbours(step_ns: Array, step: int) -> bool:
    """Where the steps before or after it are all long, the job was slow and did not stand still."""
    before = step_ns[max(step - _NEIGHBOURS, 0) : step]
    after = step_ns[step + 1 : step + 1 + _NEIGHBOURS]
    usual_ns = (float(np.median(side)) for side in (before, after) if len(side) == _NEIGHBOURS)
    return any(step_ns[step] - ns < hang_limit_ns(ns) for ns in usual_ns)


def _hang_in(job: JobModel, index: int, idle_ns: float) -> PastHang:
    times = job.times
    place = int(times.steps[index])
    is_over = job.reaches_end and job.attempt.state != "running"
    return PastHang(
        steps=(place, place),
        example=(place, place),
        since_ns=int(times.starts_ns[index]),
        until_ns=times.end_ns(index),
        step_number=int(times.numbers[index]),
        idle_ns=idle_ns,
        has_ended_job=is_over and index == len(times) - 1,
    )
