"""The longest hang that the job has come out of."""

import numpy as np

from ticktrace_analysis.findings import NO_CULPRIT, PLACES, RenderedFinding, name_ranks
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_analysis.rules import hang


def find(job: JobModel, lateness: Lateness, known: list[RenderedFinding]) -> list[RenderedFinding]:
    times, usual = job.times, float(np.median(job.times.step_ns))
    paused = np.nan_to_num(times["pause"]).max(axis=1)
    paused[1:] += paused[:-1]  # The others wait for it in the next step.
    at, rank = map(int, np.unravel_index(np.argmax(lateness.late), lateness.late.shape))
    lost, ranks, phase = float(lateness.late[at, rank]), [int(times.ranks[rank])], None
    if lost >= hang.limit_ns(usual):
        phase = lateness.phase(np.array([at]), rank)
        what = f"{name_ranks(ranks)}, in its {PLACES[phase]}, held the job up"
    else:
        beyond = times.step_ns - paused - usual
        at, ranks, what = int(beyond.argmax()), [], f"{NO_CULPRIT}: the job stood still"
        if (lost := float(beyond[at])) < hang.limit_ns(usual):
            return []
    step = int(times.steps[at])
    is_end = at == len(times) - 1 and job.silence is not None and job.attempt.state != "running"
    outcome = "and then the job ended" if is_end else "and then went on"
    finding = RenderedFinding(
        "hang",
        "warning",
        f"{what} for {lost / 1e9:,.0f} s in step {times.numbers[at]}, {outcome}",
        "Look in the hosts' logs at that time for a file system, network or device that stalled."
        " If it was a checkpoint or an evaluation, put a span of that name around it.",
        ranks,
        steps=(step, step),
        since_ns=int(times.starts_ns[at]),
        phase=phase,
        evidence={
            "state": "ended" if is_end else "recovered",
            "idle_seconds": round(lost / 1e9, 1),
        },
        holds=False,
        example=(step, step),
    )
    is_told = any(ranks in ([], other.ranks) and other.overlaps(finding) for other in known)
    return [] if is_told else [finding]
