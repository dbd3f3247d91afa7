"""The cost pass: how much time each candidate has cost the job, and so how severe it is."""

from dataclasses import replace

import numpy as np

from ticktrace_analysis import courses
from ticktrace_analysis.candidates import Candidate, Cost, LostTime
from ticktrace_analysis.gains import Gains
from ticktrace_analysis.model.episodes import CRITICAL_SHARE, MIN_STEPS
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import Array


def add_costs(job: JobModel, candidates: list[Candidate]) -> None:
    """Sets the `cost` and the `severity` of those that lose time. No second is charged twice."""
    gains = Gains(job, candidates)
    divided_ns = gains.divided_ns()
    timed = [candidate for candidate in candidates if isinstance(candidate, LostTime)]
    charges_ns = [
        divided_ns[each] if each in divided_ns else _spread_evenly(each)
        for each in timed
        if each.times is job.times  # Slowdowns and pauses are found in the job's trend.
    ]
    for candidate in timed:
        lost_ns = candidate.episode.lost_ns
        if candidate in divided_ns:
            lost_ns = float(divided_ns[candidate].sum())
        elif candidate.includes_other_faults:
            lost_ns -= sum(_growth_ns(job, candidate, charge_ns) for charge_ns in charges_ns)
            lost_ns -= sum(each.stood_still_ns for each in candidates if each.overlaps(candidate))
        candidate.episode = replace(candidate.episode, share=gains.share(candidate))
        _add_cost(job, candidate, max(lost_ns, 0))


def _spread_evenly(candidate: LostTime) -> Array:
    """Its lost time by step."""
    episode = candidate.episode
    lost_ns = np.zeros(len(candidate.times))
    lost_ns[episode.affected] = episode.lost_ns / max(len(episode.affected), 1)
    return lost_ns


def _growth_ns(job: JobModel, slowdown: LostTime, charge_ns: Array) -> float:
    """How much of a slowdown is another fault's: what that costs beyond what it cost before."""
    places = slowdown.times.steps[slowdown.episode.affected]
    onset = int(np.searchsorted(job.times.steps, places[0]))
    before_ns = charge_ns[max(onset - MIN_STEPS, 0) : onset]
    if not len(before_ns):
        return 0
    during_ns = charge_ns[np.isin(job.times.steps, places)]
    return max(float((during_ns - before_ns.mean()).sum()), 0)


def _add_cost(job: JobModel, candidate: LostTime, lost_ns: float) -> None:
    """Adds what earlier looks have seen of the same fault."""
    episode = candidate.episode
    steps_affected = len(episode.affected)
    earlier = courses.continued_by(job, candidate)
    if earlier:
        new_steps = int((candidate.times.steps[episode.affected] > earlier.places[1]).sum())
        lost_ns = earlier.lost_ns + lost_ns * new_steps / steps_affected
        steps_affected = earlier.steps_affected + new_steps
        if not job.is_live:  # An alert says how bad it is now, and a report how bad it has been.
            weight = new_steps / max(steps_affected, 1)
            share = weight * episode.share + (1 - weight) * earlier.share
            episode = candidate.episode = replace(episode, share=share)
    candidate.cost = Cost(
        lost_ns=lost_ns,
        share_of_step=episode.share,
        share_of_job=min(lost_ns / job.wall_ns, 1),
        steps_affected=steps_affected,
        step_ns=float(candidate.step_ns[episode.affected].mean()),
    )
    candidate.severity = "critical" if episode.share >= CRITICAL_SHARE else "warning"
