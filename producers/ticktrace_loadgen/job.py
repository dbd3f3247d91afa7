"""A synchronous training job with noise and at most one fault. Times are ns from its start."""

from dataclasses import dataclass

import numpy as np

from ticktrace_loadgen.shape import PHASES, JobShape, PlantedFault
from ticktrace_schemas.rows import Array, Flag, Kind

NEVER = 1 << 60
_COST, _NOISE, _LAYER_NAMES = 0.3, 0.01, 48


@dataclass(frozen=True)
class Slot:
    """What every rank records at one place of a step."""

    name: str
    category: str
    start: Array  # by rank
    end: Array
    args: str = ""
    kind: int = Kind.SPAN
    value: Array | float = 0.0
    flags: int = 0


class SimulatedJob:
    def __init__(self, shape: JobShape) -> None:
        self.shape, self.steps = shape, 0
        self.now = np.zeros(shape.ranks, np.int64)  # when each rank's next step begins
        self.died_at = np.full(shape.ranks, NEVER)
        self._chance = np.random.default_rng(shape.seed)

    def step(self) -> list[Slot]:
        """The next one's events, in the order of their ends."""
        shape, number, slots = self.shape, self.steps, list[Slot]()
        fault = shape.fault if number >= shape.fault_step else None
        layers, began = shape.spans - len(PHASES) - 1, self.now
        for phase, took in self._durations(fault).items():
            start, args = self.now, ""
            self.now = np.minimum((start.max() if phase == "all_reduce" else start) + took, NEVER)
            if phase == "data":
                slots += self._halves(Kind.FLOW_START, start)
            elif phase == "forward":
                slots += self._halves(Kind.FLOW_END, start) + self._layers(start, layers // 2)
            elif phase == "backward":
                slots += self._layers(start, layers - layers // 2)
            elif phase == "all_reduce":
                args = f'{{"group":"world","seq":{number},"ranks":null}}'
            slots.append(Slot(phase, "collective" if args else "model", start, self.now, args))
        if shape.fault == PlantedFault.NON_FINITE:
            is_bad = (np.arange(shape.ranks) == shape.fault_rank) & bool(fault)
            losses = np.where(is_bad, np.nan, 1.0)
            slots.append(Slot("loss", "probe", self.now, self.now, "", Kind.PROBE, losses))
        if fault == PlantedFault.DEATH:
            self.died_at[shape.fault_rank] = began[shape.fault_rank] + shape.step_seconds * 1e8
        self.steps += 1
        return [*slots, Slot("step", "step", began, self.now)]

    def _durations(self, fault: PlantedFault | None) -> dict[str, Array]:
        shape = self.shape
        noise = self._chance.lognormal(0, _NOISE, (len(PHASES), shape.ranks))
        shares = dict(zip(PHASES, noise * np.array([*PHASES.values()])[:, None], strict=True))
        if fault == PlantedFault.STRAGGLER:
            shares["backward"][shape.fault_rank] += _COST
        elif fault in (PlantedFault.STARVATION, PlantedFault.SLOWDOWN):
            shares["data" if fault == PlantedFault.STARVATION else "all_reduce"] += _COST
        ns = {phase: (s * shape.step_seconds * 1e9).astype(np.int64) for phase, s in shares.items()}
        if fault in (PlantedFault.HANG, PlantedFault.DEATH):
            ns["forward"][shape.fault_rank] = NEVER
        return ns

    def _layers(self, start: Array, count: int) -> list[Slot]:
        """They fill most of the phase that has just been timed. One that never ends has none."""
        each = (self.now - start) // max(count, 1)
        starts = np.where(self.now < NEVER, start + each * np.arange(count)[:, None], NEVER)
        ends = starts + each * self._chance.uniform(0.5, 0.95, (count, len(start)))
        ends = np.minimum(ends, NEVER).astype(np.int64)
        return [Slot(f"layer{n % _LAYER_NAMES}", "model", starts[n], ends[n]) for n in range(count)]

    def _halves(self, kind: int, at: Array) -> list[Slot]:
        keys = range(self.steps * self.shape.flows, (self.steps + 1) * self.shape.flows)
        return [
            Slot("batch", "flow", at, at, f'{{"key":{key}}}', kind, flags=Flag.RANK_SCOPE)
            for key in keys
        ]
