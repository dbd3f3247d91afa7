"""The cost pass: how much time a candidate has cost the job, and so how severe it is."""

from dataclasses import replace

from ticktrace_analysis import courses
from ticktrace_analysis.candidates import Candidate, Cost, LostTime
from ticktrace_analysis.model.episodes import CRITICAL_SHARE
from ticktrace_analysis.model.job import JobModel


def add_cost(job: JobModel, candidate: Candidate) -> None:
    """Sets the `cost` and the `severity` of a candidate that has an episode of lost time."""
    if not isinstance(candidate, LostTime):
        return
    episode = candidate.episode
    lost_ns = episode.lost_ns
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
