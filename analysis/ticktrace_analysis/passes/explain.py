"""The explain pass: reads a candidate's cause from the evidence."""

from ticktrace_analysis.candidates import Candidate, Explanation, LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations import CAUSES, CAUSES_OF_PAUSES, loader, storage
from ticktrace_analysis.explanations.suspicion import Suspicion
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import PAUSES


def add_cause(job: JobModel, candidate: Candidate) -> None:
    """Sets the candidate's `explanations`, and its `cause` to that of the first."""
    explanations: list[Explanation] = []
    if isinstance(candidate, LostTime) and candidate.seeks_cause and len(job.times):
        suspicion = Suspicion(job, candidate)
        causes = CAUSES_OF_PAUSES if candidate.phase in PAUSES else CAUSES
        found = (find(suspicion) for find in causes if suspicion.step_count)
        explanation = next(filter(None, found), None)
        if explanation:
            explanations.append(explanation)
        if isinstance(explanation, storage.SlowDisk):
            candidate.fellows = explanation.fellows
    is_restart = any(each.cause == Cause.LOADER_RESTART for each in explanations)
    if candidate.ranks_waiting_for_data and not is_restart:  # Its queues are full in between.
        # Workers deliver in turn, so the queue is empty only in the steps that wait.
        steps = candidate.episode.affected if isinstance(candidate, LostTime) else None
        explanations.append(loader.slow_input(job, candidate.ranks_waiting_for_data, steps))
    candidate.explanations = explanations
    if explanations and explanations[0].cause != Cause.UNKNOWN:
        candidate.cause = explanations[0].cause
