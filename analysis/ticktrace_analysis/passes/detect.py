"""The detect pass: each rule reads the job alone, and returns candidates."""

from ticktrace_analysis import rules
from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.validation import validate


def detect(job: JobModel) -> list[Candidate]:
    """The candidates of all rules, in the order of the registry."""
    candidates = []
    for name in rules.RULES:
        with job.history.errors.guard_rule(name):
            detected = list(rules.load(name)(job))
            for candidate in detected:
                validate(candidate)
                candidate.rule = name
            candidates += detected
    return candidates
