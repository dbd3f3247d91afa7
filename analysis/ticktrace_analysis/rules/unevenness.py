"""Time that is lost though no rank is late in every step: ranks that take turns, or stall."""

from collections import Counter

import numpy as np

from ticktrace_analysis import episodes, findings
from ticktrace_analysis.arrays import mean, median
from ticktrace_analysis.episodes import WARNING, Episode
from ticktrace_analysis.findings import NO_CULPRIT, Finding, ms, name_ranks
from ticktrace_analysis.job import Job
from ticktrace_analysis.rules import inputs, stragglers
from ticktrace_analysis.rules.lateness import Lateness
from ticktrace_schemas.rows import Array

_CORRELATED, _WIDE, _ONE_RANKS, _FEWEST_STEPS = 0.8, 0.03, 0.7, 10
_LEAST_STALL_NS = 5e6  # Busy cores take turns in slices of a few milliseconds.


def find(job: Job, lateness: Lateness, known: list[Finding]) -> list[Finding]:
    times = job.times
    if len(times.ranks) < 2 or len(times) < _FEWEST_STEPS:
        return []
    is_open = np.ones(lateness.late.shape, bool)  # not yet explained
    for finding in known:
        if finding.kind in ("straggler", "input_starvation") and finding.steps:
            during = (times.steps >= finding.steps[0]) & (times.steps <= finding.steps[1])
            is_open[np.ix_(during, np.isin(times.ranks, finding.ranks))] = False
            is_open[during] &= len(job.peers) == 1  # Elsewhere its lateness is inherited.
    lengths = _Lengths(job, is_open)
    if lengths.correlation >= _CORRELATED and lengths.spread >= _WIDE:
        return lengths.findings()
    late = np.where(is_open & (lateness.late >= _LEAST_STALL_NS), lateness.standing_out, 0)
    if not (episode := episodes.find(late.max(axis=1), times.step_ns, job.is_capture)):
        return []
    steps, culprits = episode.hits, late[episode.hits].argmax(axis=1)
    # With one fault that moves about, there is one late rank in each step.
    late_ranks = (episodes.shares(late[episode.at].T, times.step_ns[episode.at]) >= WARNING).sum(0)
    is_random = (late_ranks != 1).mean() > 0.1 and len(set(culprits.tolist())) > 1
    if lengths.correlation >= _CORRELATED and is_random and (found := lengths.findings()):
        return found
    lost = np.bincount(culprits, late[steps, culprits])
    if lost.max() >= _ONE_RANKS * lost.sum():
        rank = int(lost.argmax())
        own = episodes.find(late[:, rank], times.step_ns, job.is_capture)
        phase = lateness.phase(steps[culprits == rank], rank)
        return [stragglers.describe(job, lateness, {rank: own}, phase)] if own else []
    return [_rotating(job, lateness, episode, culprits)]


def _rotating(job: Job, lateness: Lateness, episode: Episode, culprits: Array) -> Finding:
    phase = lateness.phase(episode.hits, culprits)
    turns = Counter(job.times.ranks[culprits].tolist())
    usual = sorted(rank for rank, count in turns.items() if count >= 3)
    few = len(usual) <= len(job.times.ranks) / 2
    few &= sum(turns[rank] for rank in usual) >= 0.8 * turns.total()
    who = f"{name_ranks(usual)} take turns at being late"
    if not few:
        who = f"{NO_CULPRIT}: {len(turns)} ranks take turns at being late"
    evidence: dict[str, object] = {**lateness.evidence(episode.hits, culprits, phase)}
    evidence |= {"pattern": "rotating", "turns": {str(r): n for r, n in turns.most_common(5)}}
    advice = (
        "Draining one host will not help. Look for work that moves from rank to rank: uneven"
        " batches, logging, a shared file system, or too few cores for a host's processes."
    )
    if phase == "data":
        advice, more = inputs.explain(job, sorted(turns), episode.at)
        evidence |= more
    return findings.of_episode(
        "input_starvation" if phase == "data" else "straggler",
        episode,
        job.times,
        f"{who}, in their {stragglers.PLACES[phase]}, which costs {episode.share:.0%} of the time"
        " {when}",
        advice,
        ranks=usual if few else [],
        phase=phase,
        evidence=evidence,
        witnesses=[rank for rank, _ in turns.most_common(4)],
    )


class _Lengths:
    """A longer sequence lengthens both passes of its rank, and nothing on the others."""

    def __init__(self, job: Job, is_open: Array) -> None:
        self._job, passes = job, []
        for phase in ("forward", "backward"):
            ns = np.where(is_open, job.times[phase], np.nan)
            ns -= mean(ns, axis=0).astype(np.float32)
            for peers in job.peers:
                ns[:, peers] -= mean(ns[:, peers])[:, None]
            passes.append(ns)
        forward, backward = passes
        scale = np.sqrt(mean(forward**2, axis=0) * mean(backward**2, axis=0))
        by_rank = mean(forward * backward, axis=0) / np.where(scale > 0, scale, np.nan)
        self.correlation = float(np.nan_to_num(median(by_rank)))
        self._beyond = np.nan_to_num(forward + backward)
        typical = median(np.abs(self._beyond)) / job.times.step_ns
        # Over the steps in which it is widest, since it may have begun late.
        self.spread = float(np.sort(typical)[-episodes.HELD_STEPS :].min())
        self.spread *= len(job.times.ranks) == 2 or self._is_broad()

    def _is_broad(self) -> bool:
        """One late rank moves its peers' mean, and leaves the peers alike."""
        ordered = np.sort(self._beyond, axis=1)
        widths = ordered[:, -1] - ordered[:, 0]
        widest = np.argsort(widths)[-episodes.HELD_STEPS :]
        return bool(
            np.median((ordered[:, -2] - ordered[:, 0])[widest] / widths[widest].clip(1)) > 0.15
        )

    def findings(self) -> list[Finding]:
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
                    "correlation": round(self.correlation, 2),
                    "longest_beyond_mean_ms": ms(lost[episode.hits].mean()),
                },
                witnesses=job.times.ranks[:4].tolist(),
            )
        ]
