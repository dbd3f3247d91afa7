"""All ranks are slower than they were."""

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import NO_CULPRIT, PLACES, RenderedFinding, ms
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import spread
from ticktrace_analysis.model.episodes import HELD_STEPS, WARNING
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import PARTS

_PAST_STEPS = 200
_NETWORK = "Check the network: links that flap or have slowed, and other jobs on the same switches."
_ADVICE = {
    "data": "Check the storage that the loaders read, and whether a new part of the data began.",
    "transfer": _NETWORK,
    "wait": "Ranks wait longer for each other: look at the heat map of `ticktrace report --html`.",
}
_OTHERWISE = (
    "Look at what changed then: the batch or sequence length, a leak that fills memory, or devices"
    " that throttle. `ticktrace capture` shows the operators."
)
_PLACES = PLACES | {
    "transfer": "transfer in collectives",
    "wait": "wait in collectives",
    "gc": "garbage collection",
}


def find(job: JobModel, known: list[RenderedFinding]) -> list[RenderedFinding]:
    trend = job.trend
    # Steps of an evaluation are quicker, and no measure for those of training.
    with_backward = np.flatnonzero(trend["backward"].ravel() > 0)
    if 0 < len(with_backward) < len(trend):
        trend = trend.during(with_backward)
    step_ns, blocks = trend.step_ns, len(trend) // HELD_STEPS
    if blocks < 2:
        return []
    paces = np.median(step_ns[: blocks * HELD_STEPS].reshape(blocks, HELD_STEPS), axis=1)
    best_so_far = np.repeat(np.r_[np.inf, np.minimum.accumulate(paces)], HELD_STEPS)
    if not (onset := episodes.steady(step_ns - best_so_far[: len(trend)], step_ns)):
        return []
    # The best of many stretches is better than the job ever was, so ask the steps just before.
    past = slice(max(onset.at[0] - _PAST_STEPS, 0), onset.at[0])
    lost = np.where(np.arange(len(trend)) >= past.stop, step_ns - np.median(step_ns[past]), 0)
    episode = episodes.steady(lost, step_ns)
    if not episode or np.median(lost[episode.at]) < 2 * spread(step_ns[past]):
        return []
    # Where step numbers begin again, the quicker steps may be those of a different loop.
    first_pass = step_ns[: np.argmax(np.diff(trend.numbers) < 0)]
    is_as_at_first = len(first_pass) >= HELD_STEPS and (
        np.median(first_pass) >= (1 - WARNING) * np.median(step_ns[episode.at])
    )
    if is_as_at_first:
        return []
    change = {p: (np.median(trend[p][past]), np.median(trend[p][episode.at])) for p in PARTS}
    phase = max(PARTS, key=lambda part: float(change[part][1] - change[part][0]))
    before, after = ms(np.median(step_ns[past])), ms(np.median(step_ns[episode.at]))
    finding = findings.of_episode(
        "slowdown",
        episode,
        trend,
        f"{NO_CULPRIT}: a step takes {after:,.1f} ms {{when}}, against {before:,.1f} ms before;"
        f" the {_PLACES[phase]} has grown the most",
        _ADVICE.get(phase, _OTHERWISE),
        phase=phase,
        evidence={
            "step_before_ms": before,
            "phase_ms": ms(change[phase][1]),
            "phase_before_ms": ms(change[phase][0]),
        },
        witnesses=job.times.ranks[:2].tolist(),
    )
    assert finding.steps
    finding.example = max(finding.steps[0] - 5, 0), finding.steps[0] + 4
    causes = (
        other.share
        for other in known
        if other.steps and other.overlaps(finding)
        if other.steps[0] >= finding.steps[0] - HELD_STEPS or other.phase == phase
    )
    return [] if sum(causes) >= max(finding.share / 2, WARNING) else [finding]
