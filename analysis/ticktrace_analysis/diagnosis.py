"""Diagnoses an attempt, in five passes. Reports, `top` and the Prometheus sink all come here."""

from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.passes.cost import add_cost
from ticktrace_analysis.passes.detect import detect
from ticktrace_analysis.passes.explain import add_cause
from ticktrace_analysis.passes.render import render
from ticktrace_analysis.passes.suppress import suppress


def diagnose(job: JobModel) -> list[RenderedFinding]:
    """The attempt's findings, worst first.

    A rule that raises costs its own findings alone, and is left in `job.history.errors`.
    """
    errors = job.history.errors
    errors.failed_rules.clear()
    candidates = detect(job)
    unexplained = []
    with errors.guard_rule("suppress"):  # Without this pass, ranks that only waited are named.
        unexplained = suppress(job, candidates)
    findings = []
    for candidate in unexplained:
        with errors.guard_rule(candidate.rule):
            add_cause(job, candidate)
            add_cost(candidate)
            findings.append(render(job, candidate))
    return sorted(findings, key=lambda finding: finding.sort_key)
