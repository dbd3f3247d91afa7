"""Diagnoses an attempt, in five passes. Reports, `top` and the Prometheus sink all come here."""

from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.passes.cost import add_costs
from ticktrace_analysis.passes.detect import detect
from ticktrace_analysis.passes.explain import add_cause
from ticktrace_analysis.passes.render import render
from ticktrace_analysis.passes.suppress import suppress


def diagnose(job: JobModel) -> list[RenderedFinding]:
    """The attempt's findings, worst first.

    A rule that raises costs its own findings alone, and is left in `job.history.errors`.
    """
    errors = job.history.errors
    errors.begin_diagnosis()
    candidates = detect(job)
    unexplained = []
    # If this fails, nothing is reported: the candidates may name ranks that only waited.
    with errors.guard_pass("suppress"):
        unexplained = suppress(job, candidates)
    for candidate in unexplained:
        with errors.guard_pass("explain"):
            add_cause(job, candidate)
    with errors.guard_pass("cost"):
        add_costs(job, unexplained)
    findings = []
    for candidate in unexplained:
        with errors.guard_rule(candidate.rule):
            findings.append(render(job, candidate))
    return sorted(findings, key=lambda finding: finding.sort_key)
