"""Two jobs side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ticktrace_analysis.model.evidence.probes import Probe, in_order


@dataclass(frozen=True)
class ProbeComparison:
    compared: int  # that both jobs have
    differing: int
    first: tuple[Probe, Probe] | None


def compare_probes(ours: Iterable[Probe], theirs: Iterable[Probe], rtol: float) -> ProbeComparison:
    """Probes match by pass, step, rank, name and how often that name came before in the step."""
    others = {key: probe for key, _, probe in _keyed(theirs)}
    pairs = [(order, probe, others[key]) for key, order, probe in _keyed(ours) if key in others]
    differing = [(order, a, b) for order, a, b in pairs if a.differs(b, rtol)]
    return ProbeComparison(len(pairs), len(differing), min(differing)[1:] if differing else None)


def _keyed(probes: Iterable[Probe]) -> Iterator[tuple[object, tuple[int, ...], Probe]]:
    """Each with what it is matched by, and what it is ordered by."""
    passes = defaultdict(list)
    last_seen: dict[int, tuple[int, int]] = {}  # by rank: a pass and a step
    for probe in sorted(probes, key=lambda probe: probe.start_ns):
        number, step = last_seen.get(probe.rank, (0, 0))
        if probe.step >= 0:
            number += probe.step < step
            last_seen[probe.rank] = number, probe.step
        passes[number].append(probe)
    for number, own in passes.items():
        for place, repeat, probe in in_order(own):
            key = number, probe.step, probe.rank, probe.name, repeat
            yield key, (number, probe.step, place, probe.rank), probe
