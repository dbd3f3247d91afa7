"""Garbage collection. Each rank pauses at a time of its own, and all the others wait for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import duration, ms, name_ranks
from ticktrace_schemas.rows import Array


@dataclass(kw_only=True, eq=False)
class GcPauses(LostTime):
    """Time that is lost to the longest garbage collection of each step."""

    kind = "gc_pauses"

    median_pause_ns: float
    longest_pause_ns: float

    def excess_ns(self, job: JobModel) -> Array:
        return self._in_its_steps(self.times["gc"])

    def summary(self, job: JobModel) -> str:
        return (
            f"garbage collection on {name_ranks(self.ranks)} costs {self.episode.share:.0%} of the"
            f" time {self.when()}, in pauses of {ms(self.median_pause_ns):,.1f} ms"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Call `gc.freeze()` after set-up. Or call `gc.disable()`, and `gc.collect()` on every"
            " rank in the same step, now and then."
        )

    def details(self, job: JobModel) -> list[str]:
        return [f"The longest pause took {duration(self.longest_pause_ns)}."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"pause_ms": ms(self.median_pause_ns), "longest_pause_ms": ms(self.longest_pause_ns)}


def detect(job: JobModel) -> Iterator[GcPauses]:
    """Yields the pauses, naming the ranks that pause at least a fifth as long as the worst."""
    times = job.times
    if not len(times):
        return
    paused_ns = np.nan_to_num(times["gc"])
    longest_ns = paused_ns.max(axis=1)
    episode = episodes.find(longest_ns, times.step_ns, job.is_short_run)
    if not episode:
        return
    by_rank = paused_ns[episode.affected].sum(axis=0)
    yield GcPauses(
        episode=episode,
        times=times,
        ranks=times.ranks[by_rank >= by_rank.max() / 5].tolist(),
        cause=Cause.GC,
        phase="gc",
        median_pause_ns=float(np.median(longest_ns[episode.affected])),
        longest_pause_ns=float(longest_ns[episode.affected].max()),
    )
