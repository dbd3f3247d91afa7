"""What is asked of a simulated job."""

from dataclasses import dataclass
from enum import StrEnum

# Their shares of a step.
PHASES = {"data": 0.02, "forward": 0.28, "backward": 0.55, "all_reduce": 0.08, "optimizer": 0.07}


class PlantedFault(StrEnum):
    STRAGGLER = "straggler"
    STARVATION = "starvation"
    SLOWDOWN = "slowdown"
    HANG = "hang"
    DEATH = "death"
    NON_FINITE = "non-finite"


@dataclass(frozen=True)
class JobShape:
    ranks: int
    step_seconds: float
    spans: int  # in a step, with the step itself and its phases
    flows: int  # likewise
    fault: PlantedFault | None = None
    fault_rank: int = 0
    fault_step: int = 0
    seed: int = 0
