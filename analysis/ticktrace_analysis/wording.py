"""The words and numbers that the sentences of findings share."""

from collections.abc import Collection, Iterable
from typing import Any

from ticktrace_analysis.model.stops.rank_state import RankState

NO_CULPRIT = "no single culprit"
PART_NAMES = {
    "data": "data loader",
    "rollout": "generation",
    "forward": "forward pass",
    "backward": "backward pass",
    "optimizer": "optimizer",
    "graph": "compiled graph",
    "gc": "garbage collection",
    "other": "time outside the traced phases",
    "wait": "wait in collectives",
    "transfer": "transfer in collectives",
}
FREE_THE_CPU = (
    "See what else runs there. Lower the loaders' workers and `OMP_NUM_THREADS`, or get more cores."
)
_MAX_RANGES_NAMED = 6


def ms(ns: Any) -> float:
    """Nanoseconds as milliseconds, to two decimals."""
    return round(float(ns) / 1e6, 2)


def seconds(ns: float) -> str:
    """Nanoseconds as text such as "1,200 s"."""
    return f"{ns / 1e9:,.0f} s"


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as text such as "rank 3", or "ranks 0-2, 8 and 14 more"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    noun = "ranks" if len(ordered) > 1 else "rank"
    text = f"{noun} {', '.join(ranges[:_MAX_RANGES_NAMED])}"
    unnamed = sum(len(run) for run in runs[_MAX_RANGES_NAMED:])
    return f"{text} and {unnamed} more" if unnamed else text


def subject_and_verb(ranks: Collection[int], singular: str, plural: str) -> str:
    """The ranks with the verb that agrees, such as "rank 3 waits" or "ranks 0-2 wait"."""
    return f"{name_ranks(ranks)} {plural if len(ranks) > 1 else singular}"


def where(state: RankState) -> str:
    """Where a rank is in its work, such as "in `backward` of step 50"."""
    span, step = state.position
    if span is None:
        return f"after step {step}" if step >= 0 else "before its first step"
    if span == "step":
        return f"in step {step}, outside its phases"
    if step >= 0:
        return f"in `{span}` of step {step}"
    return f"in `{span}` after step {state.step_number}" if state.step >= 0 else f"in `{span}`"


def at_call_site(state: RankState) -> str:
    """Such as ", at forward (model.py:12)"; or nothing, if its stack is not known."""
    return f", at {state.call_site}" if state.stack else ""
