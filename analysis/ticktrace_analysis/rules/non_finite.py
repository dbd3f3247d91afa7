"""Probes that are not finite, and replicas that differ."""

from ticktrace_analysis.findings import NO_CULPRIT, RenderedFinding, name_ranks
from ticktrace_analysis.model.episodes import HELD_STEPS
from ticktrace_analysis.model.evidence.probes import Probe
from ticktrace_analysis.model.job import JobModel


def find(job: JobModel) -> list[RenderedFinding]:
    probes = job.history.probes
    runs = probes.non_finite_runs()
    found = [_non_finite(job, runs)] if runs else []
    if probes.diverged:
        step = probes.diverged[0][0].step
        # Replicas differ anyway once one of them has had a value that is not finite.
        if not any(first[0].step <= step <= last + 1 for first, last in runs):
            found.append(_divergence(job))
    return found


def _non_finite(job: JobModel, runs: list[tuple[list[Probe], int]]) -> RenderedFinding:
    """A loss scaler overflows now and then, so a run that has not ended comes before the first."""
    firsts, last = runs[-1] if runs[-1][1] == job.history.probes.last_step else runs[0]
    first, ranks = firsts[0], sorted({probe.rank for probe in firsts})
    finding = _of_probe(
        "non_finite",
        job,
        first,
        last,
        f"`{first.name}` is the first value that is not finite, on {name_ranks(ranks)}",
        "Probe that value's inputs in this step. On one rank, suspect its batch or its device; on"
        " all, the learning rate or the loss scale.",
    )
    finding.ranks = ranks
    finding.evidence["first_step_ever"] = job.history.order.number(runs[0][0][0].step)
    return finding


def _divergence(job: JobModel) -> RenderedFinding:
    probes = job.history.probes
    usual, *others = probes.diverged
    odd = [probe for same in others for probe in same]
    ranks, has_majority = sorted({probe.rank for probe in odd}), len(usual) > len(odd)
    summary = f"`{odd[0].name}` on {name_ranks(ranks)} differs from its replicas"
    if not has_majority:
        ranks = sorted({probe.rank for probe in usual + odd})
        summary = f"{NO_CULPRIT}: the replicas of `{odd[0].name}` on {name_ranks(ranks)} differ"
    finding = _of_probe(
        "divergence",
        job,
        odd[0],
        probes.last_diverged,
        summary,
        "Look for an update that is not reduced across ranks, or for different seeds. If one rank"
        " alone goes wrong with the same code, test its device for silent corruption.",
    )
    finding.ranks, finding.witnesses = ranks, [usual[0].rank]
    finding.evidence["replicas"] = usual[0].summary
    return finding


def _of_probe(
    kind: str, job: JobModel, probe: Probe, last: int, summary: str, advice: str
) -> RenderedFinding:
    """A value that has been right again for a while, as after a loss scaler's overflow, warns."""
    holds = job.history.probes.last_step - last < HELD_STEPS
    in_step = probe.step >= 0
    when = f"in step {job.history.order.number(probe.step)}" if in_step else "outside the steps"
    stack = {"stack": probe.about["stack"]} if "stack" in probe.about else {}
    return RenderedFinding(
        kind,
        "critical" if holds else "warning",
        f"{summary} {when}",
        advice,
        steps=(probe.step, last) if in_step else None,
        since_ns=probe.start_ns,
        evidence={"name": probe.name, **probe.summary, **stack},
        holds=holds,
        example=(max(probe.step - 1, 0), probe.step) if in_step else None,
    )
