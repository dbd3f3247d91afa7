"""Ranks that are later than their peers, step after step."""

from collections import defaultdict

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import PLACES, RenderedFinding, agree, name_ranks
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import HELD_STEPS, WARNING, Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_analysis.rules import input_starvation
from ticktrace_schemas.rows import Array

_ON_HOST = (
    "Check its device for throttling and errors, and its host for other load. If the fault stays"
    " with the host after a restart, drain the host."
)
_UNTRACED = (
    "Look for logging, metrics or I/O that only it does. Put `ticktrace.span` around those, or take"
    " `ticktrace capture --with-stack`."
)


def find(job: JobModel, lateness: Lateness) -> list[RenderedFinding]:
    step_ns, late = job.times.step_ns, lateness.late
    culprits: dict[str, dict[int, Episode]] = defaultdict(dict)
    for rank in _suspects(episodes.shares(late.T, step_ns) >= WARNING, job.is_capture).tolist():
        if episode := episodes.held(late[:, rank], step_ns, job.is_capture):
            culprits[lateness.phase(episode.hits, rank)][rank] = episode
    # Along a pipeline, a rank inherits lateness in waits that may not be traced.
    if len(job.peers) > 1 and culprits.keys() - {"other"}:
        culprits.pop("other", None)
    return [
        describe(job, lateness, together, phase)
        for phase, ranks in culprits.items()
        for together in _together(ranks)
    ]


def describe(
    job: JobModel, lateness: Lateness, culprits: dict[int, Episode], phase: str
) -> RenderedFinding:
    """`culprits` is by place among the ranks."""
    times, worst = job.times, max(culprits, key=lambda rank: culprits[rank].share)
    episode, ranks = culprits[worst], times.ranks[sorted(culprits)].tolist()
    evidence = lateness.evidence(episode.hits, worst, phase)
    late = f"{episode.share:.0%} late"
    if episode.pattern == "steady":
        what = agree(ranks, *(("has been", "have been") if episode.holds else ("was", "were")))
    else:
        what = f"{name_ranks(ranks)} stalled"
        late = f"for {episode.share:.0%} of the time"
    what += (
        f" {late} {{when}}: {'their' if ranks[1:] else 'its'} {PLACES[phase]} takes"
        f" {evidence['phase_ms']:,.1f} ms against {evidence['peers_phase_ms']:,.1f} ms on the peers"
    )
    advice, more = _UNTRACED if phase == "other" else _ON_HOST, dict[str, object]()
    if phase == "data":
        advice, more = input_starvation.explain(job, ranks, episode.at)
    peers = next(peers for peers in job.peers if worst in peers)
    witnesses = [rank for rank in times.ranks[peers].tolist() if rank not in ranks][:1]
    return findings.of_episode(
        "straggler",
        episode,
        times,
        what,
        advice,
        ranks=ranks,
        phase=phase,
        evidence=evidence | more,
        witnesses=witnesses,
    )


def _suspects(is_late: Array, is_capture: bool) -> Array:
    """The ranks that are worth a closer look."""
    if is_capture:
        return np.flatnonzero(is_late.any(axis=1))
    counts = np.pad(np.cumsum(is_late, axis=1), ((0, 0), (1, 0)))
    in_window = counts[:, HELD_STEPS:] - counts[:, :-HELD_STEPS]
    return np.flatnonzero((in_window >= HELD_STEPS // 3).any(axis=1))


def _together(culprits: dict[int, Episode]) -> list[dict[int, Episode]]:
    """Ranks that are late at the same time, as a host's are, make one finding."""
    sets: list[dict[int, Episode]] = []
    for rank, episode in sorted(culprits.items(), key=lambda pair: -pair[1].lost_ns):
        for known in sets:
            first = next(iter(known.values()))
            if first.holds == episode.holds and np.isin(episode.at, first.at).mean() > 0.5:
                known[rank] = episode
                break
        else:
            sets.append({rank: episode})
    return sets
