"""Joins a fault to what earlier looks saw of it, whose steps are no longer at hand."""

import numpy as np

from ticktrace_analysis.candidates import Candidate, LostTime
from ticktrace_analysis.findings import Course, Tier
from ticktrace_analysis.model.episodes import MAX_GAP_STEPS, Pattern
from ticktrace_analysis.model.job import JobModel


def has_course(job: JobModel, candidate: Candidate) -> bool:
    """Whether it costs time over some steps, so that a later look may see it go on."""
    return candidate.tier == Tier.LOST_TIME and bool(candidate.steps) and not job.is_ambiguous


def continued_by(job: JobModel, candidate: Candidate) -> Course | None:
    """The course that began before this candidate's first step, and that leads up to it."""
    if not (has_course(job, candidate) and candidate.steps):
        return None
    first, _ = candidate.steps
    identity = candidate.identity
    leading_up = (
        course
        for course in job.courses
        if course.places[0]
        < first
        <= course.places[1] + max(course.max_gap_steps, max_gap_steps(candidate))
        if identity.continues(course.identity)
    )
    return min(leading_up, key=lambda course: course.places, default=None)


def max_gap_steps(candidate: Candidate) -> int:
    """For how many steps a fault may pause. One that comes at long intervals may do so for two."""
    if not isinstance(candidate, LostTime) or candidate.episode.pattern == Pattern.STEADY:
        return MAX_GAP_STEPS
    return max(2 * int(np.diff(candidate.episode.affected).max(initial=0)), MAX_GAP_STEPS)
