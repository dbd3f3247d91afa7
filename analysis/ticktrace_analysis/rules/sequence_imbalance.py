"""Unequal work. A longer sequence lengthens both passes of its rank, and nothing on the others."""

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import NO_CULPRIT, RenderedFinding, ms
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import HELD_STEPS
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import Array

_CORRELATED = 0.8
_WIDE = 0.03  # of a step: how far the median rank is from the mean
_REST_DIFFER = 0.15  # of the ranks' range: what is left of it without the longest


class Sequences:
    def __init__(self, job: JobModel, is_open: Array) -> None:
        """`is_open` has the steps and ranks that no other finding explains."""
        self._job = job
        forward, backward = (self._deviations(name, is_open) for name in ("forward", "backward"))
        scale = np.sqrt(mean(forward**2, axis=0) * mean(backward**2, axis=0))
        by_rank = mean(forward * backward, axis=0) / np.where(scale > 0, scale, np.nan)
        self._correlation = float(np.nan_to_num(median(by_rank)))
        self._beyond = np.nan_to_num(forward + backward)
        self.correlate = self._correlation >= _CORRELATED

    def vary_on_every_rank(self) -> bool:
        """In the steps where they vary most. One late rank would leave its peers alike."""
        typical = median(np.abs(self._beyond)) / self._job.times.step_ns
        ordered = np.sort(self._beyond, axis=1)
        widths, of_rest = ordered[:, -1] - ordered[:, 0], ordered[:, -2] - ordered[:, 0]
        widest = np.argsort(widths)[-HELD_STEPS:]
        rest_differ = np.median(of_rest[widest] / widths[widest].clip(1)) > _REST_DIFFER
        is_wide = np.sort(typical)[-HELD_STEPS:].min() >= _WIDE
        return bool(is_wide and (rest_differ or ordered.shape[1] == 2))

    def findings(self) -> list[RenderedFinding]:
        job, lost = self._job, self._beyond.max(axis=1)
        if not (episode := episodes.find(lost, job.times.step_ns, job.is_capture)):
            return []
        return [
            findings.of_episode(
                "sequence_imbalance",
                episode,
                job.times,
                f"{NO_CULPRIT}: ranks get unequal work in each step, which costs"
                f" {episode.share:.0%} of the time {{when}}; a rank's forward and backward passes"
                " grow together, as with longer sequences",
                "Balance the tokens of each step across ranks: pack sequences, or batch by length.",
                phase="forward",
                evidence={
                    "correlation": round(self._correlation, 2),
                    "longest_beyond_mean_ms": ms(lost[episode.hits].mean()),
                },
                witnesses=job.times.ranks[:4].tolist(),
            )
        ]

    def _deviations(self, phase: str, is_open: Array) -> Array:
        """From the rank's own mean, and from its peers' in that step."""
        ns = np.where(is_open, self._job.times[phase], np.nan)
        ns -= mean(ns, axis=0).astype(np.float32)
        for peers in self._job.peers:
            ns[:, peers] -= mean(ns[:, peers])[:, None]
        return ns
