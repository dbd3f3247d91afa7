"""The cost pass: how much time a candidate has cost the job, and so how severe it is."""

from ticktrace_analysis.candidates import Candidate, Cost, LostTime
from ticktrace_analysis.model.episodes import CRITICAL_SHARE


def add_cost(candidate: Candidate) -> None:
    """Sets the `cost` and the `severity` of a candidate that has an episode of lost time."""
    if not isinstance(candidate, LostTime):
        return
    episode = candidate.episode
    candidate.cost = Cost(
        lost_ns=episode.lost_ns,
        share_of_step=episode.share,
        share_of_job=min(episode.lost_ns / float(candidate.times.wall_ns.sum()), 1),
        steps_affected=len(episode.affected),
        step_ns=float(candidate.step_ns[episode.affected].mean()),
    )
    candidate.severity = "critical" if episode.share >= CRITICAL_SHARE else "warning"
