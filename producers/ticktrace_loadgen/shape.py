"""What is asked of a simulated job."""

from dataclasses import dataclass
from enum import StrEnum

from ticktrace_schemas.errors import BadInput

PHASE_SHARES = {
    "data": 0.02,
    "forward": 0.28,
    "backward": 0.55,
    "all_reduce": 0.08,
    "optimizer": 0.07,
}
MIN_SPANS = len(PHASE_SHARES) + 1  # the phases and the step
_MAX_EVENTS_IN_MEMORY = 20_000_000


class PlantedFault(StrEnum):
    """What goes wrong in a simulated job."""

    STRAGGLER = "straggler"
    STARVATION = "starvation"
    SLOWDOWN = "slowdown"
    HANG = "hang"
    DEATH = "death"
    NON_FINITE = "non-finite"


@dataclass(frozen=True)
class JobShape:
    """The size of a simulated job, and its fault. Raises BadInput for one that cannot be made."""

    ranks: int
    step_seconds: float
    spans: int  # in each rank's step, with the step itself and its phases
    flows: int  # in each rank's step
    fault: PlantedFault | None = None
    fault_rank: int = 0
    fault_step: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.fault_rank >= self.ranks:
            raise BadInput(
                f"--fault-rank is {self.fault_rank}, expected less than --ranks, {self.ranks}"
            )
        events_in_step = self.ranks * (self.spans + 2 * self.flows)
        if events_in_step * max(1 / self.step_seconds, 1) > _MAX_EVENTS_IN_MEMORY:
            raise BadInput(
                f"that is over {_MAX_EVENTS_IN_MEMORY:,} events a second or a step;"
                " run several jobs"
            )
