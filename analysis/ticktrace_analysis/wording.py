"""The words and numbers that the sentences of findings share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ticktrace_analysis.model.lateness import LatenessStats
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
RAISE_THE_QUOTA = (
    "Raise its CPU limit (`resources.limits.cpu`, `--cpus`, `CPUQuota`), or lower its threads and"
    " loader workers to fit. The host is not at fault."
)
CHECK_THE_NETWORK = (
    "Check the network: links that flap or have slowed, and other jobs on the same switches."
)
_MAX_RANGES_NAMED = 6


def ms(ns: Any) -> float:
    """Nanoseconds as milliseconds, to two decimals."""
    return round(float(ns) / 1e6, 2)


def seconds(ns: float) -> str:
    """Nanoseconds as text such as "1,200 s"."""
    return f"{ns / 1e9:,.0f} s"


def duration(ns: float) -> str:
    """Nanoseconds as text such as "0.4 ms", "31 ms", "1.3 s" or "1,200 s"."""
    value, unit = (ns / 1e6, "ms") if abs(ns) < 1e9 else (ns / 1e9, "s")
    return f"{value:,.{1 if abs(value) < 10 else 0}f} {unit}"


def time_span(total_seconds: float) -> str:
    """Seconds as text such as "40 seconds", "12 minutes", "5 hours" or "3 days"."""
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, length = next((each for each in units if total_seconds >= 2 * each[1]), ("second", 1))
    return counted(round(total_seconds / length), unit)


def size(size_bytes: float) -> str:
    """Bytes as text such as "288 B", "1.5 MB" or "32 GB"."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    unit, length = next((each for each in units if size_bytes >= each[1]), ("B", 1))
    value = size_bytes / length
    return f"{value:,.{1 if value < 10 and length > 1 else 0}f} {unit}"


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def named_values(values: Mapping[str, Any]) -> str:
    """Values by their names, such as "peak memory 1.5 and shape [64, 8]"."""
    return listed(
        [f"{str(name).replace('_', ' ')} {_plain(each)}" for name, each in values.items()]
    )


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return f"({named_values(value)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)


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


def name_hosts(hosts: Sequence[str]) -> str:
    """One host's name, or how many there are."""
    return hosts[0] if len(hosts) == 1 else f"{len(hosts):,} hosts"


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


def describe_lateness(stats: LatenessStats, who: str) -> list[str]:
    """How far behind a rank is, and who waits. `who` begins the first sentence."""
    details = [f"{who} is {duration(stats.late_ms * 1e6)} behind in such a step."]
    if stats.peers_wait_ms > stats.wait_ms:
        details.append(
            f"Its peers wait {duration(stats.peers_wait_ms * 1e6)} in collectives, and it waits"
            f" {duration(stats.wait_ms * 1e6)}."
        )
    return details
