"""Events that were dropped on their host, or that have not arrived."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import counted, name_ranks

_IF_DROPPED = "Raise `TICKTRACE_RING_EVENTS`, or record less."
_IF_MISSING = "See `ticktrace dead-letters list`, the topics' retention, and the store's files."


@dataclass(kw_only=True, eq=False)
class LostEvents(Candidate):
    """The events that the trace lacks, and the ranks that they were of."""

    kind = "data_loss"
    tier = Tier.CONTEXT
    summary_without_blame = "events or heartbeats are missing"

    dropped: int
    missing: int

    def summary(self, job: JobModel) -> str:
        return (
            f"{self.dropped + self.missing:,} events of {name_ranks(self.ranks)} were lost, so the"
            " other findings may be incomplete"
        )

    def advice(self, job: JobModel) -> str:
        sentences = []
        if self.dropped:
            sentences.append(_IF_DROPPED)
        if self.missing:
            sentences.append(_IF_MISSING)
        return " ".join(sentences)

    def details(self, job: JobModel) -> list[str]:
        details = []
        if self.dropped:
            details.append(f"{counted(self.dropped, 'event')} never left the host.")
        if self.missing:
            details.append(f"{counted(self.missing, 'event')} left the host and did not arrive.")
        return details

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"state": "events lost", "dropped": self.dropped, "missing": self.missing}


def detect(job: JobModel) -> Iterator[LostEvents]:
    """Yields the sums of all streams that have lost events."""
    lost = {stream: counts for stream, counts in job.lost_events.items() if any(counts)}
    if not lost:
        return
    yield LostEvents(
        ranks=sorted({stream.rank for stream in job.attempt.streams if stream.stream in lost}),
        dropped=sum(dropped for dropped, _ in lost.values()),
        missing=sum(missing for _, missing in lost.values()),
    )
