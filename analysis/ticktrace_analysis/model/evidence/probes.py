"""Probed values: the first that is not finite, and the first on which replicas disagree."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from ticktrace_analysis.model.arrays import numbers

COLUMNS = ["rank", "step", "start_ns", "name", "value", "args"]
_STATISTICS = ("max", "min", "mean", "norm")
_MOST_WAITING, _MOST_RUNS = 2_000_000, 100
ROUNDING = 1e-6  # A sum of the same numbers depends on how many threads make it.


class Probe(NamedTuple):
    rank: int
    step: int  # -1 outside any
    start_ns: int
    name: str
    norm: float
    args: str

    @property
    def about(self) -> dict[str, Any]:
        try:
            found = json.loads(self.args)
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}

    @property
    def summary(self) -> dict[str, Any]:
        about = self.about
        return {
            key: about[key] for key in (*_STATISTICS, "crc32", "shape", "dtype") if key in about
        }

    @property
    def is_finite(self) -> bool:
        """A norm can overflow though every number is finite."""
        return math.isfinite(self.norm) or all(
            isinstance(self.about.get(key), int | float) for key in ("max", "min")
        )

    def differs(self, other: "Probe", tolerance: float = ROUNDING) -> bool:
        """With a tolerance beyond rounding, checksums say nothing."""
        if self.args == other.args:
            return False
        ours, theirs = self.summary, other.summary
        if tolerance <= ROUNDING and "crc32" in ours and "crc32" in theirs:
            return bool(ours["crc32"] != theirs["crc32"] or ours["shape"] != theirs.get("shape"))
        pairs = {key: (ours.get(key), theirs.get(key)) for key in _STATISTICS}
        if not all(isinstance(value, int | float) for pair in pairs.values() for value in pair):
            return any(ours.get(key) != theirs.get(key) for key in (*_STATISTICS, "shape"))
        scale = max(abs(ours["max"]), abs(ours["min"]))  # A mean near 0 is mostly rounding.
        return ours.get("shape") != theirs.get("shape") or not all(
            math.isclose(ours[key], theirs[key], rel_tol=tolerance, abs_tol=tolerance * scale)
            for key in _STATISTICS
        )


def read(rows: pa.Table) -> Iterator[Probe]:
    places = (numbers(rows[name]).tolist() for name in ("rank", "step", "start_ns"))
    names, args = (rows[name].cast(pa.large_string()).to_pylist() for name in ("name", "args"))
    return map(Probe, *places, names, numbers(rows["value"], 0).tolist(), args)


def in_order(probes: Iterable[Probe]) -> list[tuple[int, int, Probe]]:
    """Each with its place in its step, and among those of its name on its rank.

    Ranks may record different probes, so the place is the latest that any rank gives it.
    """
    counts, places, found = Counter[object](), dict[object, int](), []
    for probe in sorted(probes):
        cell = probe.rank, probe.step
        key = probe.step, probe.name, counts[cell, probe.name]
        places[key] = max(places.get(key, 0), counts[cell])
        found.append((key, probe))
        counts.update([cell, (cell, probe.name)])
    return [(places[key], key[2], probe) for key, probe in found]


class Probes:
    """Orders by step and by place in the step, so the hosts' clocks play no part."""

    def __init__(self) -> None:
        # By step, the first on each rank that had it at that place. None in a finite step.
        self._non_finite: dict[int, list[Probe]] = {}
        self.diverged: list[list[Probe]] = []  # the first, by value, the most common first
        self.last_step = self.last_diverged = -1
        self._waiting: dict[int, list[Probe]] = defaultdict(list)
        self._changed: set[int] = set()
        self._count = 0

    def add(self, rows: pa.Table) -> None:
        for probe in read(rows):
            if self._count < _MOST_WAITING or not (
                probe.is_finite or self._non_finite.get(probe.step)
            ):
                self._waiting[probe.step].append(probe)
                self._changed.add(probe.step)
                self._count += 1

    def review(self, complete_below: float) -> None:
        """Looks at all that has come, and lets go of the steps that can get no more."""
        for step in sorted(self._changed):
            placed = in_order(self._waiting[step])
            self._find_non_finite(step, placed)
            self._find_diverged(step, placed)
            self.last_step = max(self.last_step, step)
        self._changed.clear()
        if len(self._non_finite) > 4 * _MOST_RUNS:
            self._forget_inner_steps()
        for step in [step for step in self._waiting if 0 <= step < complete_below]:
            self._count -= len(self._waiting.pop(step))

    def non_finite_runs(self) -> list[tuple[list[Probe], int]]:
        """Of each run of such steps: its first probes, and its last step."""
        steps = sorted(self._non_finite)
        runs = (
            list(run)
            for is_bad, run in groupby(steps, lambda s: bool(self._non_finite[s]))
            if is_bad
        )
        return [(self._non_finite[run[0]], run[-1]) for run in runs]

    def _find_non_finite(self, step: int, placed: list[tuple[int, int, Probe]]) -> None:
        bad = [(place, probe) for place, _, probe in placed if not probe.is_finite]
        earliest = min((place for place, _ in bad), default=0)
        self._non_finite[step] = [probe for place, probe in bad if place == earliest]

    def _forget_inner_steps(self) -> None:
        """Of a run of steps that are all finite, or all not, its ends are enough."""
        steps = sorted(self._non_finite)
        runs = [list(run) for _, run in groupby(steps, lambda s: bool(self._non_finite[s]))]
        kept = (step for run in runs[:2] + runs[-_MOST_RUNS:] for step in (run[0], run[-1]))
        self._non_finite = {step: self._non_finite[step] for step in kept}

    def _find_diverged(self, step: int, placed: list[tuple[int, int, Probe]]) -> None:
        replicas: dict[tuple[str, int], list[Probe]] = defaultdict(list)
        for _, repeat, probe in sorted(placed):
            if '"replicated":true' in probe.args and probe.is_finite:
                replicas[probe.name, repeat].append(probe)
        for probes in replicas.values():
            if any(probe.differs(probes[0]) for probe in probes):
                self.last_diverged = max(self.last_diverged, step)
                if not self.diverged or _is_no_later(probes[0], self.diverged[0][0]):
                    self.diverged = _by_value(probes)
                return


def _is_no_later(probe: Probe, other: Probe) -> bool:
    in_steps = min(probe.step, other.step) >= 0 or probe.step == other.step
    return probe.step <= other.step if in_steps else probe.start_ns <= other.start_ns


def _by_value(probes: list[Probe]) -> list[list[Probe]]:
    """Past a few values, it only matters that there are many."""
    classes: list[list[Probe]] = []
    for probe in probes:
        same = next((known for known in classes[:8] if not probe.differs(known[0])), None)
        classes.append([probe]) if same is None else same.append(probe)
    return sorted(classes, key=len, reverse=True)
