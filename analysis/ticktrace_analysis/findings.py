"""What a rule has found, and the words that findings share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ticktrace_analysis.model.episodes import CRITICAL, Episode
from ticktrace_analysis.model.step_times import StepTimes

SEVERITIES = ("critical", "warning")
# Among findings of one severity, those of the first tier come first, and then the costlier.
_TIERS = (
    ("dead", "hang"),
    ("non_finite", "divergence"),
    (
        *("straggler", "stage_imbalance", "sequence_imbalance", "gc_pauses", "input_starvation"),
        *("slowdown", "cpu_saturation"),
    ),
    ("restart", "data_loss"),
)
KINDS = tuple(kind for tier in _TIERS for kind in tier)
NO_CULPRIT = "no single culprit"
PLACES = {
    "data": "data loader",
    "forward": "forward pass",
    "backward": "backward pass",
    "optimizer": "optimizer",
    "graph": "compiled graph",
    "other": "time outside the traced phases",
}
_STEPS_SHOWN, _MOST_NAMED = 10, 6


@dataclass
class RenderedFinding:
    """One thing that is wrong with a job: what, on which ranks, since when, and what to do.

    Its steps are places (see `step_order`) until `diagnose` turns them into the job's numbers.
    """

    kind: str
    severity: str
    summary: str
    advice: str
    ranks: list[int] = field(default_factory=list)  # none where there is no single culprit
    hosts: list[str] = field(default_factory=list)  # by default those of the ranks
    steps: tuple[int, int] | None = None
    since_ns: int | None = None
    phase: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    holds: bool = True  # as of the newest step or heartbeat
    share: float = 0.0  # of the time of its steps, that it costs
    witnesses: list[int] = field(default_factory=list)  # ranks to look at beside its own
    example: tuple[int, int] | None = None  # steps that show it
    example_ns: tuple[int | None, int | None] = (None, None)  # when, where step numbers repeat
    attempt: str | None = None  # that shows it, if that is an earlier one
    culprits: list[tuple[int, str]] = field(default_factory=list)  # each rank, with its host

    @property
    def order(self) -> tuple[int, int, float]:
        tier = next(number for number, kinds in enumerate(_TIERS) if self.kind in kinds)
        return SEVERITIES.index(self.severity), tier, -self.share

    def overlaps(self, other: "RenderedFinding") -> bool:
        if not (self.steps and other.steps):
            return False
        return self.steps[0] <= other.steps[1] and other.steps[0] <= self.steps[1]


@dataclass(frozen=True)
class Failure:
    """How an earlier attempt of a launch ended."""

    attempt: str
    cause: RenderedFinding
    culprits: list[tuple[int, str]]  # each rank at fault, with the host that it had then


@dataclass(frozen=True)
class BlindSpot:
    """Something that diagnosis could not see, and what would let it."""

    kind: str
    summary: str


def of_episode(
    kind: str, episode: Episode, times: StepTimes, what: str, advice: str, **more: Any
) -> RenderedFinding:
    """`what` is the summary, with `{when}` where the steps are to be named."""
    first, last = (int(times.steps[at]) for at in episode.at[[0, -1]])
    since, until = times.numbers[episode.at[[0, -1]]]
    when = f"in step {since}" if first == last else f"in steps {since}-{until}"
    if episode.holds and episode.pattern != "capture":
        when = f"since step {since}"
    summary = what.replace("{when}", when, 1)
    if episode.pattern == "capture":
        cause = "one stall" if len(episode.at) == 1 else f"{len(episode.at)} steps"
        summary += f" ({cause} in a short capture of {len(times)})"
    evidence = {
        "pattern": episode.pattern,
        "share_of_step": round(episode.share, 3),
        "share_of_job": round(min(episode.lost_ns / float(times.step_ns.sum()), 1), 3),
        "lost_seconds": round(episode.lost_ns / 1e9, 3),
        "steps_affected": len(episode.hits),
        "step_ms": ms(float(times.step_ns[episode.hits].mean())),
    }
    return RenderedFinding(
        kind,
        "critical" if episode.share >= CRITICAL else "warning",
        summary,
        advice,
        steps=(first, last),
        since_ns=int(times.starts_ns[episode.at[0]]),
        evidence=evidence | more.pop("evidence", {}),
        holds=episode.holds,
        share=episode.share,
        example=(first, min(first + _STEPS_SHOWN - 1, last)),
        **more,
    )


def ms(ns: Any) -> float:
    return round(float(ns) / 1e6, 2)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 8 and 14 more"."""
    ordered = sorted(ranks)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    named = ", ".join(f"{r[0]}-{r[-1]}" if r[1:] else str(r[0]) for r in runs[:_MOST_NAMED])
    rest = sum(map(len, runs[_MOST_NAMED:]))
    return f"rank{'s' * (len(ordered) > 1)} {named}" + f" and {rest} more" * bool(rest)


def agree(ranks: list[int], one: str, several: str) -> str:
    """The ranks as a sentence's subject, with its verb."""
    return f"{name_ranks(ranks)} {several if len(ranks) > 1 else one}"
