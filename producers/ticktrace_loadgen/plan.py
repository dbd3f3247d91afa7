"""How long things take in some steps of a simulated job, with noise and with its fault."""

from dataclasses import dataclass

import numpy as np

from ticktrace_loadgen.shape import JobShape, PlantedFault
from ticktrace_schemas.rows import Array

DELAY_SHARE = 0.3  # of a healthy step, that a fault adds
_NOISE = 0.01
_FAULTS_OF_EVERY_RANK = (PlantedFault.STARVATION, PlantedFault.SLOWDOWN)


@dataclass(frozen=True)
class StepPlan:
    """Some steps that are simulated at once. Arrays are by step and rank, and times are in ns."""

    shape: JobShape
    numbers: Array  # of the steps, as a column
    random: np.random.Generator

    def duration(self, share: float, ranks: slice = slice(None)) -> Array:
        """Draws the time of something that takes this share of a healthy step."""
        size = (len(self.numbers), len(range(self.shape.ranks)[ranks]))
        noise = 1 + _NOISE * self.random.standard_normal(size)
        return np.asarray(np.rint(noise * (share * self.shape.step_seconds * 1e9)))

    def has(self, fault: PlantedFault) -> Array:
        """Whether each rank has this fault in each step."""
        shape = self.shape
        has_fault = np.zeros((len(self.numbers), shape.ranks), bool)
        if fault == shape.fault:
            is_in_time = self.numbers >= shape.fault_step
            if shape.fault_last_step is not None:
                is_in_time &= self.numbers <= shape.fault_last_step
            ranks = slice(None) if fault in _FAULTS_OF_EVERY_RANK else [shape.fault_rank]
            has_fault[:, ranks] = is_in_time
        return has_fault

    def delay(self, fault: PlantedFault, parts: int = 1) -> Array:
        """The time that a fault adds, at each of the `parts` places of a step where it strikes."""
        delay_ns = round(DELAY_SHARE * self.shape.step_seconds * 1e9 / parts)
        return np.where(self.has(fault), delay_ns, 0.0)

    def stall(self) -> Array:
        """The time that a hang or a death adds, which is infinite."""
        return np.where(self.has(PlantedFault.HANG) | self.has(PlantedFault.DEATH), np.inf, 0.0)
