"""Garbage collection. Each rank pauses at a time of its own, and all the others wait for it."""

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import RenderedFinding, ms, name_ranks
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.job import JobModel


def find(job: JobModel) -> list[RenderedFinding]:
    times, paused = job.times, np.nan_to_num(job.times["gc"])
    if not (episode := episodes.find(paused.max(axis=1), times.step_ns, job.is_capture)):
        return []
    by_rank = paused[episode.hits].sum(axis=0)
    ranks = times.ranks[by_rank >= by_rank.max() / 5].tolist()
    longest = paused[episode.hits].max(axis=1)
    return [
        findings.of_episode(
            "gc_pauses",
            episode,
            times,
            f"garbage collection on {name_ranks(ranks)} costs {episode.share:.0%} of the time"
            f" {{when}}, in pauses of {ms(np.median(longest)):,.1f} ms",
            "Call `gc.freeze()` after set-up. Or call `gc.disable()`, and `gc.collect()` on every"
            " rank in the same step, now and then.",
            ranks=ranks,
            phase="gc",
            evidence={"pause_ms": ms(np.median(longest)), "longest_pause_ms": ms(longest.max())},
        )
    ]
