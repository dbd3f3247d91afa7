"""Joins a fault to what earlier looks saw of it, whose steps are no longer at hand."""

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Course, Tier
from ticktrace_analysis.model.episodes import MAX_GAP_STEPS
from ticktrace_analysis.model.job import JobModel


def has_course(job: JobModel, candidate: Candidate) -> bool:
    """Whether it costs time over some steps, so that a later look may see it go on."""
    return candidate.tier == Tier.LOST_TIME and bool(candidate.steps) and not job.is_ambiguous


def continued_by(job: JobModel, candidate: Candidate) -> Course | None:
    """The course that began before this candidate's first step, and that leads up to it."""
    if not (has_course(job, candidate) and candidate.steps):
        return None
    first, _ = candidate.steps
    for course in job.courses:
        began, ended = course.places
        if course.identity == candidate.identity and began < first <= ended + MAX_GAP_STEPS:
            return course
    return None
