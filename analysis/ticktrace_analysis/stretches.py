"""Diagnoses a long attempt a stretch at a time, so that its memory does not grow with its steps."""

from collections.abc import Iterator
from dataclasses import replace

from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import RenderedFinding, Tier
from ticktrace_analysis.model.episodes import MIN_STEPS
from ticktrace_analysis.model.job import JobModel

_CELLS = 1_000_000
_MIN_STEPS = 256
_MAX_STEPS = 25_000
_OVERLAP_STEPS = 2 * MIN_STEPS  # so that a short episode lies whole in one stretch


def earlier_stretches(job: JobModel) -> Iterator[JobModel]:
    """Yields the oldest steps of its history, and lets go of them, while plenty would be left."""
    window = job.history.steps
    length = min(max(_CELLS // max(len(job.trainers), 1), _MIN_STEPS), _MAX_STEPS)
    while len(window) >= 2 * length:
        stretch = window.times().during(slice(length))
        yield replace(job, stretch=stretch, silence_seconds=None, lost_events={}, failures=())
        window.keep_last(len(window) - length + _OVERLAP_STEPS)


class Findings:
    """The findings of all stretches. A fault that goes on from one to the next is one finding."""

    def __init__(self) -> None:
        self._found: list[RenderedFinding] = []

    def add(self, job: JobModel) -> JobModel:
        """Diagnoses the next stretch, or the last. Returns it as the rules have measured it."""
        job = replace(job, courses=[each.course for each in self._found if each.course])
        new = diagnose(job)
        if job.stretch is not None:
            # The sources of evidence remember wrong values, which are left to the last look.
            new = [each for each in new if each.steps and each.tier != Tier.WRONG_VALUES]
        self._found = [old for old in self._found if not any(_is_later(each, old) for each in new)]
        self._found += new
        return job

    def worst_first(self) -> list[RenderedFinding]:
        """All that have been found so far."""
        return sorted(self._found, key=lambda finding: finding.sort_key)


def _is_later(finding: RenderedFinding, old: RenderedFinding) -> bool:
    """Whether it is a later look at the same fault."""
    if finding.course and old.course:
        return finding.course.takes_in(old.course)
    return (finding.kind, finding.since_ns) == (old.kind, old.since_ns)
