"""Time that is lost though no rank is late in every step: ranks that take turns, or stall."""

from collections import Counter

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import NO_CULPRIT, PLACES, RenderedFinding, name_ranks
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import WARNING, Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_analysis.rules import input_starvation, straggler
from ticktrace_analysis.rules.sequence_imbalance import Sequences
from ticktrace_schemas.rows import Array

_FEWEST_STEPS = 10
_ONE_RANKS = 0.7  # of the lost time: with so much, one rank is the culprit
_LEAST_STALL_NS = 5e6  # Busy cores take turns in slices of a few milliseconds.


def find(job: JobModel, lateness: Lateness, known: list[RenderedFinding]) -> list[RenderedFinding]:
    times = job.times
    if len(times.ranks) < 2 or len(times) < _FEWEST_STEPS:
        return []
    is_open = np.ones(lateness.late.shape, bool)  # not yet explained
    for finding in known:
        if finding.kind in ("straggler", "input_starvation") and finding.steps:
            during = (times.steps >= finding.steps[0]) & (times.steps <= finding.steps[1])
            is_open[np.ix_(during, np.isin(times.ranks, finding.ranks))] = False
            is_open[during] &= len(job.peers) == 1  # Elsewhere its lateness is inherited.
    sequences = Sequences(job, is_open)
    if sequences.correlate and sequences.vary_on_every_rank():
        return sequences.findings()
    late = np.where(is_open & (lateness.late >= _LEAST_STALL_NS), lateness.standing_out, 0)
    if not (episode := episodes.find(late.max(axis=1), times.step_ns, job.is_capture)):
        return []
    steps, culprits = episode.hits, late[episode.hits].argmax(axis=1)
    # With one fault that moves about, there is one late rank in each step.
    late_ranks = (episodes.shares(late[episode.at].T, times.step_ns[episode.at]) >= WARNING).sum(0)
    is_random = (late_ranks != 1).mean() > 0.1 and len(set(culprits.tolist())) > 1
    if sequences.correlate and is_random and (found := sequences.findings()):
        return found
    lost = np.bincount(culprits, late[steps, culprits])
    if lost.max() >= _ONE_RANKS * lost.sum():
        rank = int(lost.argmax())
        own = episodes.find(late[:, rank], times.step_ns, job.is_capture)
        phase = lateness.phase(steps[culprits == rank], rank)
        return [straggler.describe(job, lateness, {rank: own}, phase)] if own else []
    return [_rotating(job, lateness, episode, culprits)]


def _rotating(
    job: JobModel, lateness: Lateness, episode: Episode, culprits: Array
) -> RenderedFinding:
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
        advice, more = input_starvation.explain(job, sorted(turns), episode.at)
        evidence |= more
    return findings.of_episode(
        "input_starvation" if phase == "data" else "straggler",
        episode,
        job.times,
        f"{who}, in their {PLACES[phase]}, which costs {episode.share:.0%} of the time {{when}}",
        advice,
        ranks=usual if few else [],
        phase=phase,
        evidence=evidence,
        witnesses=[rank for rank, _ in turns.most_common(4)],
    )
