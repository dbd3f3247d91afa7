"""Checkpoints, evaluation or compilation take a large share of the wall time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.pauses import MIN_PAUSE_NS, pausing_ranks
from ticktrace_analysis.model.step_times import PAUSES
from ticktrace_analysis.wording import duration, ms, name_ranks
from ticktrace_schemas.rows import Array

_MIN_TOTAL_NS = 100e6

_SUMMARIES = {
    "checkpoint": "checkpoints on {ranks} take {share} of the time: it saved {times}",
    "evaluation": "evaluation on {ranks} takes {share} of the time: it ran {times}",
    "compile": "compilation on {ranks} takes {share} of the time: it compiled again {times}",
}
_ADVICE = {
    "checkpoint": "Save less often, let each rank save its own shard, or save in the background"
    " with `torch.distributed.checkpoint.async_save`.",
    "evaluation": "Evaluate less often or on fewer batches, share the batches among all ranks, or"
    " evaluate checkpoints in another job. If its loader has workers, keep them with"
    " `persistent_workers=True`.",
    "compile": "`TORCH_LOGS=recompiles` says what changed. If it is a shape, pad the batches to a"
    " few lengths, or compile with `dynamic=True`.",
}


@dataclass(kw_only=True, eq=False)
class PauseOverhead(LostTime):
    """One kind of pause. Its ranks are those that pause, and not those that wait for them."""

    kind = "pause_overhead"
    summary_without_blame = "checkpoints, evaluation or compilation take much of the time"

    phase: str
    pauses_ns: Array  # in each step that has one

    @property
    def step_ns(self) -> Array:
        return self.times.wall_ns

    @property
    def seeks_cause(self) -> bool:
        return self.phase == "evaluation"

    def summary(self, job: JobModel) -> str:
        count = len(self.pauses_ns)
        summary = _SUMMARIES[self.phase].format(
            ranks=name_ranks(self.ranks),
            share=f"{self.episode.share:.0%}",
            times="once" if count == 1 else f"{count:,} times",
        )
        each = "" if count == 1 else " each"
        return f"{summary} {self.when()}, for {ms(self.pauses_ns.mean()):,.0f} ms{each}"

    def advice(self, job: JobModel) -> str:
        return _ADVICE[self.phase]

    def details(self, job: JobModel) -> list[str]:
        if len(self.pauses_ns) == 1:
            return []
        return [f"The longest pause took {duration(self.pauses_ns.max())}."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "pauses": len(self.pauses_ns),
            "pause_ms": ms(self.pauses_ns.mean()),
            "longest_pause_ms": ms(self.pauses_ns.max()),
        }


def detect(job: JobModel) -> Iterator[PauseOverhead]:
    """Yields each kind of pause that takes a large share.

    It goes by the job's trend, since pauses may be further apart than each rank's steps are kept.
    """
    trend = job.trend
    for part in PAUSES:
        paused_ns = trend.longest(part)
        paused_ns[paused_ns < MIN_PAUSE_NS] = 0
        if paused_ns.sum() < _MIN_TOTAL_NS:
            continue
        episode = _find_episode(job, paused_ns)
        if not episode:
            continue
        is_kept = job.times.longest(part).max(initial=0) >= MIN_PAUSE_NS
        ranks = pausing_ranks(job.times, part) if is_kept else job.history.pauses.last_ranks[part]
        first = int(trend.steps[episode.steps[0]])
        yield PauseOverhead(
            episode=episode,
            times=trend,
            ranks=ranks,
            cause=Cause.RECOMPILATION if part == "compile" else Cause.UNKNOWN,
            phase=part,
            witnesses=np.setdiff1d(job.times.ranks, ranks)[:1].tolist(),
            example=(max(first - 1, 0), first + 1),
            pauses_ns=paused_ns[episode.affected],
        )


def _find_episode(job: JobModel, paused_ns: Array) -> Episode | None:
    """The pauses of the whole job, or else those of its latest stretch."""
    wall_ns = job.trend.wall_ns
    overall = episodes.find_overall(paused_ns, wall_ns, job.is_complete)
    if overall and overall.holds:
        return overall
    latest = episodes.find(paused_ns, wall_ns, is_short_run=False)
    return latest if latest and latest.holds else overall
