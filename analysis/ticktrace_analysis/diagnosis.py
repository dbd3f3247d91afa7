"""Runs every rule. The report, `top` and the Prometheus sink all come here."""

from ticktrace_analysis.findings import Finding
from ticktrace_analysis.job import Job
from ticktrace_analysis.rules import (
    collector,
    deaths,
    hangs,
    inputs,
    losses,
    past_hangs,
    slowdown,
    stages,
    stragglers,
    unevenness,
    values,
)
from ticktrace_analysis.rules.lateness import Lateness


def diagnose(job: Job) -> list[Finding]:
    """Worst first. A rule leaves out what those before it have explained."""
    found = deaths.find(job) or hangs.find(job)
    found += losses.find(job, found) + values.find(job)
    timing: list[Finding] = []
    if len(job.times):
        lateness = Lateness(job.times, job.peers)
        timing += stragglers.find(job, lateness)
        timing += collector.find(job) + stages.find(job)
        timing += inputs.find_starvation(job, timing)
        timing += unevenness.find(job, lateness, timing)
        timing += past_hangs.find(job, lateness, timing)
        timing += slowdown.find(job, timing)
        timing = inputs.add_saturation(job, timing)
    else:
        timing += inputs.find_starvation(job, timing)
    timing += inputs.find_busy_loaders(job, timing)
    for finding in found + timing:
        finding.hosts = finding.hosts or job.hosts_of(finding.ranks)
    return sorted(found + timing, key=lambda finding: finding.order)
