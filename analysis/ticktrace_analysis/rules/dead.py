"""Ranks that were killed or have crashed. The first takes the others with it."""

from ticktrace_analysis.findings import NO_CULPRIT, RenderedFinding, agree, name_ranks
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState, standings
from ticktrace_analysis.rules import endings, hang

_AT_ONCE_NS = 20_000_000  # The shipper looks at its rings in rounds that are further apart.


def find(job: JobModel) -> list[RenderedFinding]:
    if not any(stream.has_died for stream in job.trainers.values()):
        return []
    ranks = standings(job)
    gone = [s for s in ranks.values() if s.stream.has_died]
    if not gone:
        return []
    if finding := _hung_before(job, gone, len(ranks)):
        return [finding]
    earliest = min(s.stream.seen_ns for s in gone)
    first = [s for s in gone if s.stream.seen_ns <= earliest + _AT_ONCE_NS]
    # A peer of a dead rank is waiting for it, or has had an exception from its collective.
    first = [s for s in first if s.stream.state == "dead"] or first
    first = [s for s in first if not s.collectives] or first
    if leavers := endings.left_early(job, first[0], earliest + _AT_ONCE_NS):
        return [_exited(leavers, gone)]
    one, numbers = first[0], [s.rank for s in first]
    was_killed, is_all = one.stream.state == "dead", len(first) == len(ranks) > 1
    verbs = ("was killed", "were killed") if was_killed else ("crashed", "crashed")
    # An exception closes every span on its way out.
    place = one.place if was_killed or one.innermost or one.step < 0 else f"in or {one.place}"
    summary = f"{agree(numbers, *verbs)} {place}"
    advice = "Its standard error has the traceback."
    if was_killed:
        advice = (
            "Look for the out-of-memory killer (`dmesg`, or OOMKilled on the pod), an eviction,"
            " or a crash in native code."
        )
    if is_all:
        summary = f"{NO_CULPRIT}: {summary}, all at once"
        advice = "The job was cancelled, or lost its host." if was_killed else advice
    elif len(gone) > len(first):
        summary += f", and {len(gone) - len(first)} more followed"
    step, span = max(one.step, 0), one.innermost
    return [
        RenderedFinding(
            "dead",
            "critical",
            summary,
            advice,
            numbers,
            steps=(step, step) if one.step >= 0 else None,
            since_ns=earliest,
            phase=one.phase,
            evidence={
                "state": one.stream.state,
                "open_span": span.name if span else None,
                "pid": one.stream.pid,
                "ranks_gone": len(gone),
            },
            witnesses=[rank for rank in ranks if rank not in numbers][:1],
            example=(max(step - 2, 0), step + 1) if one.step >= 0 else None,
        )
    ]


def _exited(leavers: list[RankState], gone: list[RankState]) -> RenderedFinding:
    least = min(each.step for each in leavers)
    first = [each for each in leavers if each.step == least]
    one, numbers = first[0], [each.rank for each in first]
    place = f"in or {one.place}" if least >= 0 else "before the first step"
    return RenderedFinding(
        "dead",
        "critical",
        f"{name_ranks(numbers)} exited {place} while the job went on, and"
        f" {len(gone)} more followed",
        "Look for a `sys.exit` that only it reaches, and give every rank as many batches.",
        numbers,
        steps=(least, least) if least >= 0 else None,
        since_ns=one.stream.seen_ns,
        evidence={"state": "finished", "pid": one.stream.pid, "ranks_gone": len(gone)},
        witnesses=[gone[0].rank],
        example=(max(least - 2, 0), least + 1) if least >= 0 else None,
    )


def _hung_before(job: JobModel, gone: list[RankState], count: int) -> RenderedFinding | None:
    """A hang usually ends with a timeout or a cancellation, and is the thing to know."""
    limit = hang.limit_ns(job.history.usual_step_ns)
    idle = [s for s in gone if s.idle_ns > limit and not s.excuse]
    culprits = [s for s in idle if s.sample.get("stopped")] or [
        s for s in idle if not s.collectives
    ]
    if not culprits or len(culprits) == count > 1:
        return None
    one, numbers = culprits[0], [s.rank for s in culprits]
    finding = hang.describe(
        job,
        one,
        f"{agree(numbers, 'was', 'were')} stuck {one.place} for {one.idle_ns / 1e9:,.0f} s, until"
        " the job ended",
        "Its open span says where. For the Python stack, install py-spy where the shipper runs.",
        one,
    )
    if stack := one.sample.get("stack"):
        finding.summary, finding.advice = (
            f"{finding.summary}; it was at {stack[0]}",
            "See its stack.",
        )
    finding.ranks, finding.holds, finding.evidence["state"] = numbers, False, one.stream.state
    finding.witnesses = [s.rank for s in gone if s.rank not in numbers][:1]
    return finding
