"""A pipeline goes at the pace of its heaviest stage."""

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import RenderedFinding, ms, name_ranks
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.job import JobModel

_COMPUTE = ("forward", "backward", "optimizer", "graph")
_SAME_PACE = 0.05


def find(job: JobModel) -> list[RenderedFinding]:
    times = job.times
    if len(job.peers) < 2:
        return []
    paces = np.array([median(median(times["step"][:, peers])) for peers in job.peers])
    stages = [
        peers
        for peers, pace in zip(job.peers, paces, strict=True)
        if abs(pace - median(paces)) <= _SAME_PACE * pace  # The others wait for nobody.
    ]
    if len(stages) < 2:
        return []
    compute = times.total(_COMPUTE)
    work = np.array([median(compute[:, peers]) for peers in stages])  # by stage and step
    beyond = np.nan_to_num(work - mean(work, axis=0))
    usual = mean(beyond)
    heaviest = int(usual.argmax())
    if not (episode := episodes.held(beyond[heaviest], times.step_ns, job.is_capture)):
        return []
    is_heavy = usual >= 0.75 * usual.max()
    heavy, light = (
        np.concatenate([stages[at] for at in np.flatnonzero(chosen)])
        for chosen in (is_heavy, ~is_heavy)
    )

    def typical(ns: np.ndarray, ranks: np.ndarray) -> float:
        return float(median(median(ns[np.ix_(episode.at, ranks)])))

    ranks = sorted(times.ranks[heavy].tolist())
    ours, theirs = typical(compute, heavy), typical(compute, light)
    return [
        findings.of_episode(
            "stage_imbalance",
            episode,
            times,
            f"the pipeline stage of {name_ranks(ranks)} computes for {ms(ours):,.1f} ms a step"
            f" against {ms(theirs):,.1f} ms in the others, which costs {episode.share:.0%} of the"
            " time {when}",
            "Move layers out of that stage; the last one also has the output layer and the loss."
            " If the stages used to be even, check its hosts instead.",
            ranks=ranks,
            phase=max(_COMPUTE, key=lambda p: typical(times[p], heavy) - typical(times[p], light)),
            evidence={"stages": len(stages), "stage_ms": ms(ours), "other_stages_ms": ms(theirs)},
            witnesses=times.ranks[light[:1]].tolist(),
        )
    ]
