"""What the trace lacks. A rank that is not heard from is late with its news, not stuck."""

from ticktrace_analysis.findings import RenderedFinding, agree, name_ranks
from ticktrace_analysis.model.job import SILENT_SECONDS, JobModel
from ticktrace_analysis.model.rank_state import standings

_ON_MISSING = "See `ticktrace dead-letters list`, the topics' retention, and the store's files."


def find(job: JobModel, known: list[RenderedFinding]) -> list[RenderedFinding]:
    return _late_news(job, {rank for finding in known for rank in finding.ranks}) + _lost(job)


def _late_news(job: JobModel, explained: set[int]) -> list[RenderedFinding]:
    if max((job.silence or {}).values(), default=0) <= SILENT_SECONDS:
        return []
    silent = [s for s in standings(job).values() if s.silence > SILENT_SECONDS]
    if not (silent := [s for s in silent if s.rank not in explained]):
        return []
    ranks, seconds = [s.rank for s in silent], min(s.silence for s in silent)
    step = max(s.step for s in silent)
    return [
        RenderedFinding(
            "data_loss",
            "warning",
            f"{agree(ranks, 'has', 'have')} sent no heartbeat for {seconds:,.0f} s, so what"
            f" {'they do' if ranks[1:] else 'it does'} is not known",
            "Run `ticktrace doctor` on the host. If the host is gone, so is the rank.",
            ranks,
            steps=(step, step) if step >= 0 else None,
            since_ns=max(s.stream.seen_ns for s in silent),
            evidence={"state": "telemetry late", "silent_seconds": round(seconds, 1)},
            example=(max(step - 2, 0), step) if step >= 0 else None,
        )
    ]


def _lost(job: JobModel) -> list[RenderedFinding]:
    streams = [s for s in job.attempt.streams if any(job.lost.get(s.stream, ()))]
    if not streams:
        return []
    dropped, missing = (sum(job.lost[s.stream][at] for s in streams) for at in (0, 1))
    ranks = sorted({stream.rank for stream in streams})
    advice = ["Raise `TICKTRACE_RING_EVENTS`, or record less."] * bool(dropped)
    advice += [_ON_MISSING] * bool(missing)
    return [
        RenderedFinding(
            "data_loss",
            "warning",
            f"{dropped + missing:,} events of {name_ranks(ranks)} were lost, so the other findings"
            " may be incomplete",
            " ".join(advice),
            ranks,
            evidence={"state": "events lost", "dropped": dropped, "missing": missing},
        )
    ]
