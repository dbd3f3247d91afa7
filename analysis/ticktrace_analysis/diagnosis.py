"""Runs every rule. The report, `top` and the Prometheus sink all come here."""

from dataclasses import replace

from ticktrace_analysis import restarts
from ticktrace_analysis.findings import NO_CULPRIT, RenderedFinding
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_analysis.rules import (
    dead,
    gc_pauses,
    hang,
    input_starvation,
    lost_events,
    non_finite,
    past_hang,
    slowdown,
    stage_imbalance,
    straggler,
    taking_turns,
)

# What is still true where it is not known which trainers belong together.
_WITHOUT_BLAME = {
    "dead": "a trainer was killed or has crashed",
    "hang": "a trainer has stood still",
    "non_finite": "a value is not finite",
    "data_loss": "events or heartbeats are missing",
    "slowdown": "the steps have become slower",
    "input_starvation": "a trainer waits for its data",
}


def diagnose(job: JobModel) -> list[RenderedFinding]:
    """Worst first. A rule leaves out what those before it have explained."""
    found = dead.find(job) or hang.find(job)
    found += lost_events.find(job, found) + non_finite.find(job) + _timing(job)
    if job.is_ambiguous:
        found = [_without_blame(finding) for finding in found if finding.kind in _WITHOUT_BLAME]
    for finding in found:
        finding.hosts = finding.hosts or job.hosts_of(finding.ranks)
        finding.culprits = job.with_hosts(finding.ranks)
        if job.history.order.begins_again:
            _show_step_numbers(job, finding)
    return sorted(found + restarts.find(job), key=lambda finding: finding.order)


def _timing(job: JobModel) -> list[RenderedFinding]:
    found: list[RenderedFinding] = []
    if len(job.times):
        lateness = Lateness(job.times, job.peers)
        found += straggler.find(job, lateness)
        found += gc_pauses.find(job) + stage_imbalance.find(job)
        found += input_starvation.find_starvation(job, found)
        found += taking_turns.find(job, lateness, found)
        found += past_hang.find(job, lateness, found)
        found += slowdown.find(job, found)
        found = input_starvation.add_saturation(job, found)
    else:
        found += input_starvation.find_starvation(job, found)
    return found + input_starvation.find_busy_loaders(job, found)


def _without_blame(finding: RenderedFinding) -> RenderedFinding:
    return replace(
        finding,
        summary=f"{NO_CULPRIT}: {_WITHOUT_BLAME[finding.kind]}",
        advice="No rank is named, as the trainers cannot be told from those of another training.",
        ranks=[],
        hosts=[],
        witnesses=[],
        phase=None,
        evidence={},
    )


def _show_step_numbers(job: JobModel, finding: RenderedFinding) -> None:
    """The rules give places. The example stays within one pass, which its times pick out."""
    order = job.history.order
    if not finding.steps:
        return
    first, last = finding.steps
    shown = first
    if finding.example:
        shown = min(max(first, finding.example[0]), finding.example[1])
        beginning, following = order.beginning(shown), order.after(shown)
        low, high = finding.example
        high = min(high, following.first_place - 1) if following else high
        finding.example = order.number(max(low, beginning.first_place)), order.number(high)
        finding.example_ns = (
            beginning.began_ns if beginning.ordinal > 1 else None,
            following.began_ns - 1 if following else None,
        )
    finding.steps = order.number(first), order.number(last)
    if job.history.seen_from_start >= job.trainers.keys():
        finding.evidence["pass"] = order.pass_of(first).ordinal
        finding.evidence["last_pass"] = order.pass_of(last).ordinal
