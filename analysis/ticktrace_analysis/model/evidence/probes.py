"""Probed values: the first that is not finite, and the first on which replicas disagree."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from ticktrace_analysis.model.arrays import numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource

COLUMNS = ["rank", "step", "start_ns", "name", "value", "args"]
ROUNDING = 1e-6  # A sum of the same numbers depends on how many threads make it.

_NUMERIC_STATISTICS = ("max", "min", "mean", "norm")
_MAX_PROBES_HELD = 2_000_000
_MAX_RUNS = 100
_MAX_DISTINCT_VALUES = 8  # Past a few values, it only matters that there are many.


class Probe(NamedTuple):
    """The statistics of one tensor, as one rank recorded them."""

    rank: int
    step: int  # -1 outside any
    start_ns: int
    name: str
    norm: float
    args: str  # JSON

    @property
    def arguments(self) -> dict[str, Any]:
        """`args`, decoded."""
        try:
            decoded = json.loads(self.args)
        except (ValueError, RecursionError):
            return {}
        return decoded if isinstance(decoded, dict) else {}

    @property
    def statistics(self) -> dict[str, Any]:
        """The arguments that describe the value."""
        arguments = self.arguments
        keys = (*_NUMERIC_STATISTICS, "crc32", "shape", "dtype")
        return {key: arguments[key] for key in keys if key in arguments}

    @property
    def is_finite(self) -> bool:
        """Whether every number in it is finite. Its norm can overflow though they are."""
        if math.isfinite(self.norm):
            return True
        return all(isinstance(self.arguments.get(key), int | float) for key in ("max", "min"))

    def differs(self, other: "Probe", tolerance: float = ROUNDING) -> bool:
        """Whether the two have different values. Checksums count unless the tolerance is wide."""
        if self.args == other.args:
            return False
        ours = self.statistics
        theirs = other.statistics
        if ours.get("shape") != theirs.get("shape"):
            return True
        if tolerance <= ROUNDING and "crc32" in ours and "crc32" in theirs:
            return bool(ours["crc32"] != theirs["crc32"])
        values = [side.get(key) for side in (ours, theirs) for key in _NUMERIC_STATISTICS]
        if not all(isinstance(value, int | float) for value in values):
            return any(ours.get(key) != theirs.get(key) for key in _NUMERIC_STATISTICS)
        scale = max(abs(ours["max"]), abs(ours["min"]))  # A mean near 0 is mostly rounding.
        return not all(
            math.isclose(ours[key], theirs[key], rel_tol=tolerance, abs_tol=tolerance * scale)
            for key in _NUMERIC_STATISTICS
        )


class PlacedProbe(NamedTuple):
    """A probe with its place in its step, by which ranks are compared without their clocks."""

    position: int  # among all probes of the step
    repeat: int  # how many of the same name came before it in the step, on its rank
    probe: Probe


class NonFiniteRun(NamedTuple):
    """Consecutive steps that each have a probe that is not finite."""

    first_probes: list[Probe]  # of each rank that had one at the earliest position
    last_step: int

    @property
    def first_step(self) -> int:
        return self.first_probes[0].step


class NonFiniteSteps:
    """The steps that have values, and in each the first ones that are not finite."""

    def __init__(self) -> None:
        self.by_step: dict[int, list[Probe]] = {}  # empty where all are finite

    def runs(self) -> list[NonFiniteRun]:
        """Each run of steps that are not finite, oldest first."""
        return [
            NonFiniteRun(self.by_step[run[0]], run[-1])
            for run in self._split(sorted(self.by_step))
            if self.by_step[run[0]]
        ]

    def forget_inner_steps(self, complete_below: float) -> None:
        """Once it has many, keeps of the complete steps the ends of the first and latest runs."""
        if len(self.by_step) <= 4 * _MAX_RUNS:
            return
        runs = self._split(sorted(step for step in self.by_step if step < complete_below))
        ends = {step for run in runs[:2] + runs[-_MAX_RUNS:] for step in (run[0], run[-1])}
        self.by_step = {
            step: probes
            for step, probes in self.by_step.items()
            if step in ends or step >= complete_below
        }

    def _split(self, steps: list[int]) -> list[list[int]]:
        """The steps, in runs that are either all finite or all not."""
        return [list(run) for _, run in groupby(steps, lambda step: bool(self.by_step[step]))]


def read(rows: pa.Table) -> Iterator[Probe]:
    """The probes in these rows of the store's table."""
    return map(
        Probe,
        numbers(rows["rank"]).tolist(),
        numbers(rows["step"]).tolist(),
        numbers(rows["start_ns"]).tolist(),
        rows["name"].cast(pa.large_string()).to_pylist(),
        numbers(rows["value"], 0).tolist(),
        rows["args"].cast(pa.large_string()).to_pylist(),
    )


def in_order(probes: Iterable[Probe]) -> list[PlacedProbe]:
    """Gives each probe its place. Where ranks differ, the latest position counts."""
    in_step = Counter[tuple[int, int]]()  # by rank and step
    of_name = Counter[tuple[int, int, str]]()  # by rank, step and name
    positions: dict[tuple[int, str, int], int] = {}  # by step, name and repeat
    repeats = []
    for probe in sorted(probes):
        repeat = of_name[probe.rank, probe.step, probe.name]
        key = probe.step, probe.name, repeat
        positions[key] = max(positions.get(key, 0), in_step[probe.rank, probe.step])
        repeats.append((repeat, probe))
        in_step[probe.rank, probe.step] += 1
        of_name[probe.rank, probe.step, probe.name] += 1
    return [
        PlacedProbe(positions[probe.step, probe.name, repeat], repeat, probe)
        for repeat, probe in repeats
    ]


class Probes(EvidenceSource):
    """Looks at each step's probes when it is settled, and keeps only those that are wrong."""

    takes = ("kind", "probe")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self.last_step = -1  # that has any probe
        # The first replicated probe that differs, grouped by value, the most common value first.
        self.diverged: list[list[Probe]] = []
        self.last_diverged_step = -1
        self.non_finite = NonFiniteSteps()
        self._held: dict[int, list[Probe]] = defaultdict(list)  # by step
        self._held_count = 0
        self._changed_steps: set[int] = set()

    def add(self, rows: pa.Table) -> None:
        for probe in read(rows):
            if self._held_count < _MAX_PROBES_HELD or self._is_first_non_finite(probe):
                self._held[probe.step].append(probe)
                self._held_count += 1
                self._changed_steps.add(probe.step)

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        for step in sorted(self._changed_steps):
            placed = in_order(self._held[step])
            self._find_non_finite(step, placed)
            self._find_diverged(step, placed)
            self.last_step = max(self.last_step, step)
        self._changed_steps.clear()
        self.non_finite.forget_inner_steps(complete_below)
        for step in [step for step in self._held if 0 <= step < complete_below]:
            self._held_count -= len(self._held.pop(step))

    def _is_first_non_finite(self, probe: Probe) -> bool:
        return not probe.is_finite and not self.non_finite.by_step.get(probe.step)

    def _find_non_finite(self, step: int, placed: list[PlacedProbe]) -> None:
        wrong = [each for each in placed if not each.probe.is_finite]
        earliest = min((each.position for each in wrong), default=0)
        self.non_finite.by_step[step] = [each.probe for each in wrong if each.position == earliest]

    def _find_diverged(self, step: int, placed: list[PlacedProbe]) -> None:
        replicas: dict[tuple[str, int], list[Probe]] = defaultdict(list)
        for _, repeat, probe in sorted(placed):
            if '"replicated":true' in probe.args and probe.is_finite:
                replicas[probe.name, repeat].append(probe)
        for probes in replicas.values():
            if any(probe.differs(probes[0]) for probe in probes):
                self.last_diverged_step = max(self.last_diverged_step, step)
                if not self.diverged or _is_no_later(probes[0], self.diverged[0][0]):
                    self.diverged = _by_value(probes)
                return


def _is_no_later(probe: Probe, other: Probe) -> bool:
    """Orders two probes by their steps, or by the clock if only one of them is in a step."""
    if min(probe.step, other.step) >= 0 or probe.step == other.step:
        return probe.step <= other.step
    return probe.start_ns <= other.start_ns


def _by_value(probes: list[Probe]) -> list[list[Probe]]:
    """Groups equal probes, the largest group first."""
    equals: list[list[Probe]] = []
    for probe in probes:
        for group in equals[:_MAX_DISTINCT_VALUES]:
            if not probe.differs(group[0]):
                group.append(probe)
                break
        else:
            equals.append([probe])
    return sorted(equals, key=len, reverse=True)
