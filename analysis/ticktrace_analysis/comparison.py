"""Two jobs side by side."""

from collections.abc import Iterable
from dataclasses import dataclass

from ticktrace_analysis.probes import Probe, in_order


@dataclass(frozen=True)
class ProbeComparison:
    compared: int  # that both jobs have
    differing: int
    first: tuple[Probe, Probe] | None


def compare_probes(ours: Iterable[Probe], theirs: Iterable[Probe], rtol: float) -> ProbeComparison:
    """Probes match by step, rank, name and how often that name came before in the step."""
    others = {(p.step, p.rank, p.name, repeat): p for _, repeat, p in in_order(theirs)}
    pairs = [
        ((probe.step, place, probe.rank), probe, other)
        for place, repeat, probe in in_order(ours)
        if (other := others.get((probe.step, probe.rank, probe.name, repeat)))
    ]
    differing = [(order, a, b) for order, a, b in pairs if a.differs(b, rtol)]
    return ProbeComparison(len(pairs), len(differing), min(differing)[1:] if differing else None)
