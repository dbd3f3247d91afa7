"""A synchronous training job with noise and at most one fault. Times are ns from its start."""

from dataclasses import dataclass

import numpy as np

from ticktrace_loadgen.shape import MIN_SPANS, PHASE_SHARES, JobShape, PlantedFault
from ticktrace_schemas.rows import Array, EventFlag, EventKind

NEVER = 1 << 60

_DELAY_SHARE = 0.3  # of a healthy step, that a fault adds
_NOISE = 0.01
_LAYER_NAMES = 48
_DEATH_SHARE = 0.1  # of its last step, that a dying rank lives through


@dataclass(frozen=True)
class StepEvent:
    """An event that every rank records at the same point of a step. Arrays are by rank."""

    name: str
    category: str
    start: Array
    end: Array
    args: str = ""
    kind: int = EventKind.SPAN
    value: Array | float = 0.0
    flags: int = 0


class SimulatedJob:
    """Makes the events of one step after another, for all ranks at once."""

    def __init__(self, shape: JobShape) -> None:
        self.shape = shape
        self.steps = 0  # that have been made
        self.now = np.zeros(shape.ranks, np.int64)  # by rank: when its next step begins
        self.died_at = np.full(shape.ranks, NEVER)
        self._random = np.random.default_rng(shape.seed)

    def next_step(self) -> list[StepEvent]:
        """The next step's events, in the order of their ends."""
        shape = self.shape
        fault = shape.fault if self.steps >= shape.fault_step else None
        step_start = self.now
        events = []
        for phase, duration_ns in self._durations_ns(fault).items():
            events += self._run_phase(phase, duration_ns)
        if shape.fault == PlantedFault.NON_FINITE:
            losses = np.ones(shape.ranks)
            if fault:
                losses[shape.fault_rank] = np.nan
            probe = StepEvent(
                "loss", "probe", self.now, self.now, kind=EventKind.PROBE, value=losses
            )
            events.append(probe)
        if fault == PlantedFault.DEATH:
            lifetime_ns = _DEATH_SHARE * shape.step_seconds * 1e9
            self.died_at[shape.fault_rank] = step_start[shape.fault_rank] + lifetime_ns
        self.steps += 1
        return [*events, StepEvent("step", "step", step_start, self.now)]

    def _run_phase(self, phase: str, duration_ns: Array) -> list[StepEvent]:
        """Moves `now` past a phase. Returns the events within it, and then its own span."""
        start = self.now
        if phase == "all_reduce":
            self.now = np.minimum(start.max() + duration_ns, NEVER)
            args = f'{{"group":"world","seq":{self.steps},"ranks":null}}'
            return [StepEvent(phase, "collective", start, self.now, args)]

        self.now = np.minimum(start + duration_ns, NEVER)
        layers = self.shape.spans - MIN_SPANS
        within = []
        if phase == "data":
            within = self._flow_halves(EventKind.FLOW_START, start)
        elif phase == "forward":
            within = self._flow_halves(EventKind.FLOW_END, start) + self._layers(start, layers // 2)
        elif phase == "backward":
            within = self._layers(start, layers - layers // 2)
        return [*within, StepEvent(phase, "model", start, self.now)]

    def _durations_ns(self, fault: PlantedFault | None) -> dict[str, Array]:
        shape = self.shape
        noise = self._random.lognormal(0, _NOISE, (len(PHASE_SHARES), shape.ranks))
        shares = {phase: noise[i] * share for i, (phase, share) in enumerate(PHASE_SHARES.items())}
        if fault == PlantedFault.STRAGGLER:
            shares["backward"][shape.fault_rank] += _DELAY_SHARE
        elif fault == PlantedFault.STARVATION:
            shares["data"] += _DELAY_SHARE
        elif fault == PlantedFault.SLOWDOWN:
            shares["all_reduce"] += _DELAY_SHARE
        durations_ns = {
            phase: (share * shape.step_seconds * 1e9).astype(np.int64)
            for phase, share in shares.items()
        }
        if fault in (PlantedFault.HANG, PlantedFault.DEATH):
            durations_ns["forward"][shape.fault_rank] = NEVER
        return durations_ns

    def _layers(self, start: Array, count: int) -> list[StepEvent]:
        """Spans that fill most of the phase that has just run. One that never ends has none."""
        slot_ns = (self.now - start) // max(count, 1)
        starts = np.where(self.now < NEVER, start + slot_ns * np.arange(count)[:, None], NEVER)
        ends = starts + slot_ns * self._random.uniform(0.5, 0.95, (count, len(start)))
        ends = np.minimum(ends, NEVER).astype(np.int64)
        return [
            StepEvent(f"layer{index % _LAYER_NAMES}", "model", starts[index], ends[index])
            for index in range(count)
        ]

    def _flow_halves(self, kind: int, time: Array) -> list[StepEvent]:
        keys = range(self.steps * self.shape.flows, (self.steps + 1) * self.shape.flows)
        return [
            StepEvent(
                "batch", "flow", time, time, f'{{"key":{key}}}', kind, flags=EventFlag.RANK_SCOPE
            )
            for key in keys
        ]
