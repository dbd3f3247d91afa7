"""A job that has stopped moving, and the rank that the others wait for."""

from collections import Counter

from ticktrace_analysis.findings import NO_CULPRIT, RenderedFinding, agree, name_ranks
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState, standings
from ticktrace_analysis.model.waits import Wait, awaited_by, open_collectives, waiting_in

LEAST_SECONDS, USUAL_STEPS, EXCUSED_SECONDS = 10, 5, 1800
_ADVICE = {
    "stopped": "It has had SIGSTOP, or a debugger holds it. `kill -CONT {pid}` resumes it.",
    "finished": "Give every rank the same number of batches, or use DDP's `join`.",
    "silent": "Its host is lost or cut off, or its shipper has stopped too. Check the host.",
    "stuck": "Its open span says where. For the Python stack, run `py-spy dump --pid {pid}` on its"
    " host, or install py-spy where the shipper runs.",
}


def limit_ns(usual_step_ns: float) -> float:
    return max(LEAST_SECONDS * 1e9, USUAL_STEPS * usual_step_ns)


def find(job: JobModel) -> list[RenderedFinding]:
    ranks, limit = standings(job), limit_ns(job.history.usual_step_ns)
    running, progress = [s for s in ranks.values() if not s.stream.ended], job.history.progress_ns
    if all(s.stream.seen_ns - progress.get(s.rank, 0) <= limit for s in running):
        return []
    freshest = min(s.silence for s in running)
    silent = {s.rank for s in running if s.is_silent(freshest)}
    heard = {s.rank for s in running} - silent
    finished = ranks.keys() - heard - silent
    quiet = [ranks[rank] for rank in heard if ranks[rank].idle_ns > limit]
    stopped = {s.rank for s in quiet if s.sample.get("stopped")}
    stuck = {s.rank for s in quiet if not s.excuse or s.idle_ns > EXCUSED_SECONDS * 1e9}
    if not stuck | stopped:
        return []
    waits = open_collectives(job, ranks)
    # A rank may wait for a message from one that the trace does not name.
    blind = {rank for rank in stuck if ranks[rank].collectives} - waiting_in(waits)
    free = stuck - blind - waiting_in(wait for wait in waits if wait.absent)
    overdue = awaited_by(stuck, waits)
    for state, culprits in (
        ("stopped", stopped),
        ("stuck", free & awaited_by(heard, waits)),
        ("stuck", free - waiting_in(waits) if blind else set()),
        ("finished", overdue & finished),
        ("silent", overdue & silent),
    ):
        if culprits:
            return [_blame(job, ranks, culprits, state, waits)]

    last_step = max((ranks[rank].step for rank in finished), default=float("inf"))
    if not waits and all(ranks[rank].step >= last_step for rank in stuck):
        return []  # Training is over, and a rank is tidying up.
    if busy := heard - stuck:  # The stuck may be waiting for these, unless these step on.
        newest = max(ranks[rank].step for rank in busy)
        left_behind = {rank for rank in free if ranks[rank].step < newest - 1}
        return [_blame(job, ranks, left_behind, "stuck", waits)] if left_behind else []
    everyone = [ranks[rank] for rank in sorted(stuck)]
    if culprits := _odd_ones(job, everyone):
        return [_blame(job, ranks, culprits, "stuck", waits)]
    return [_no_culprit(job, everyone, waits, overdue - ranks.keys())]


def _odd_ones(job: JobModel, stuck: list[RankState]) -> set[int]:
    """The ranks that stand elsewhere than most, or of two the one that has not come as far."""

    def where(standing: RankState) -> tuple[object, ...]:
        if not standing.collectives:
            return standing.step, standing.place
        oldest = standing.collectives[0]
        return oldest.name, *job.history.groups.of_open_span(standing.rank, oldest.args)

    if len(stuck) == 1:
        return {stuck[0].rank}
    places = {standing.rank: where(standing) for standing in stuck}
    ((usual, count),) = Counter(places.values()).most_common(1)
    if count > len(stuck) / 2:
        return {rank for rank, place in places.items() if place != usual}
    if len({standing.collectives[0].name for standing in stuck if standing.collectives}) > 1:
        return set()
    least = min(_how_far(job, standing) for standing in stuck)
    behind = {standing.rank for standing in stuck if _how_far(job, standing) == least}
    return behind if len(behind) <= len(stuck) / 2 else set()


def _how_far(job: JobModel, standing: RankState) -> tuple[int, ...]:
    order = (None, "data", "forward", "backward", "optimizer")
    finished = sum(group.finished.get(standing.rank, 0) for group in job.history.groups.all[:64])
    return finished, standing.step, order.index(standing.phase)


def _blame(
    job: JobModel, ranks: dict[int, RankState], culprits: set[int], state: str, waits: list[Wait]
) -> RenderedFinding:
    first, numbers = ranks[min(culprits)], sorted(culprits)
    wait = next((w for w in waits if w.absent & culprits), None)
    wait = wait or next((w for w in waits if w.waiting - culprits), None)
    waiting = sorted(wait.waiting - culprits) if wait else []
    timed = first if state in ("stuck", "stopped") else ranks[waiting[0]]
    seconds = f"{timed.idle_ns / 1e9:,.0f} s"
    summary = {
        "stuck": f"{agree(numbers, 'has', 'have')} been stuck {first.place} for {seconds}",
        "stopped": f"{agree(numbers, 'has', 'have')} been stopped {first.place} for {seconds}",
        "finished": f"{agree(numbers, 'has', 'have')} finished {first.place}",
        "silent": f"{agree(numbers, 'has', 'have')} gone silent {first.place}",
    }[state]
    finding = describe(job, timed, summary, _ADVICE[state].format(pid=first.stream.pid), first)
    finding.ranks, finding.witnesses, finding.evidence["state"] = numbers, waiting[:1], state
    if wait and waiting:
        finding.summary += f"; {agree(waiting, 'waits', 'wait')} in `{wait.name}`"
        finding.evidence |= _about(wait)
    if stack := first.sample.get("stack"):
        finding.advice = finding.advice if state != "stuck" else "Its stack says where."
        finding.summary += f"; it is at {stack[0]}"
    return finding


def _no_culprit(
    job: JobModel, stuck: list[RankState], waits: list[Wait], unknown: set[int]
) -> RenderedFinding:
    first = stuck[0]
    summary = f"{NO_CULPRIT}: no rank has moved for {first.idle_ns / 1e9:,.0f} s"
    advice = "Look for something that all ranks use: a file system, a server, a lock."
    if unknown:
        summary += f"; {name_ranks(unknown)} may not have come, but there is no trace of that"
        advice = "Check that those ranks have started, and trace them too."
    elif any(wait.absent for wait in waits) or (waits and len({s.place for s in stuck}) > 1):
        summary += "; they wait for each other in different collectives"
        advice = "Every rank has to make the same collectives in the same order."
    elif waits:
        summary += f"; all have entered `{waits[0].name}`, and it does not complete"
        advice = "Check the network and the devices. `NCCL_DEBUG=INFO` names a link that fails."
    else:
        summary += f"; {name_ranks([first.rank])} is {first.place}"
    finding = describe(job, first, summary, advice, first)
    finding.witnesses = [standing.rank for standing in stuck[:4]]
    finding.evidence |= {"state": "stuck", **(_about(waits[0]) if waits else {})}
    return finding


def describe(
    job: JobModel, timed: RankState, summary: str, advice: str, culprit: RankState
) -> RenderedFinding:
    """`timed` is the rank on whose clock the hang has lasted."""
    span, step = culprit.innermost, max(culprit.step, 0)
    evidence = {
        "idle_seconds": round(timed.idle_ns / 1e9, 1),
        "usual_step_seconds": round(job.history.usual_step_ns / 1e9, 3),
        "open_span": span.name if span else None,
        "pid": culprit.stream.pid,
    }
    sample = {key: culprit.sample[key] for key in ("cpu_percent", "stack") if key in culprit.sample}
    steps = (step, step) if culprit.step >= 0 else None
    return RenderedFinding(
        "hang",
        "critical",
        summary,
        advice,
        steps=steps,
        since_ns=timed.progress_ns,
        phase=culprit.phase,
        evidence=evidence | sample,
        example=steps and (max(step - 2, 0), step + 1),
    )


def _about(wait: Wait) -> dict[str, object]:
    return {
        "collective": wait.name,
        "group": wait.group,
        "seq": wait.seq,
        "ranks_waiting": len(wait.waiting),
    }
