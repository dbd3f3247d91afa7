"""What is planted in a job, and what its report has to put first."""

import random
from dataclasses import dataclass

# By fault, the kind of finding.
KINDS = {
    "straggler": "straggler",
    "rotating straggler": "straggler",
    "stage imbalance": "stage_imbalance",
    "sequence imbalance": "sequence_imbalance",
    "garbage collection": "gc_pauses",
    "slowdown": "slowdown",
    "input starvation": "input_starvation",
    "CPU saturation": "cpu_saturation",
    "hang": "hang",
    "death": "dead",
    "non-finite value": "non_finite",
    "divergence": "divergence",
    "lost events": "data_loss",
}
HEALTHY = "healthy"
HOST_RANKS = 8  # on each host of a simulated job
# A fault costs this share of the job's time. The rules warn from 0.10.
_MIN_COST = 0.13
_MAX_COST = 0.5


@dataclass(frozen=True)
class Plan:
    """One job, and the fault that is planted in it. Not every fault uses every field."""

    seed: int
    fault: str  # a key of KINDS, or HEALTHY
    ranks: int
    stages: int  # of pipeline parallelism
    steps: int
    onset: int  # the step in which the fault begins
    rank: int  # that has the fault
    phase: str  # that has the fault
    cost: float  # the share of the job's time that the fault takes

    @property
    def delay_per_step(self):
        """The delay that gives the fault its cost, as a share of a healthy step."""
        return self.cost / (1 - self.cost)

    def stage_of(self, rank):
        """Returns the pipeline stage that a rank is in."""
        return rank * self.stages // self.ranks

    def culprits(self, host_ranks):
        """Returns the ranks that the finding has to name, or None if any will do."""
        all_ranks = range(self.ranks)
        match self.fault:
            case "stage imbalance":
                stage = self.stage_of(self.rank)
                return [rank for rank in all_ranks if self.stage_of(rank) == stage]
            case "CPU saturation":
                host = self.rank // host_ranks
                return [rank for rank in all_ranks if rank // host_ranks == host]
            case "rotating straggler" | "sequence imbalance" | "slowdown":
                return []
            case "garbage collection" | "input starvation":
                return None
        return [self.rank]

    def is_met_by(self, findings, host_ranks):
        """Returns whether the first finding is the planted fault. A healthy job must have none."""
        if self.fault == HEALTHY:
            return not findings
        if not findings:
            return False
        first = findings[0]
        has_phase = self.fault != "straggler" or first["phase"] == self.phase
        has_ranks = self.culprits(host_ranks) in (None, first["ranks"])
        return first["kind"] == KINDS[self.fault] and has_ranks and has_phase


def draw(seed, fault, ranks, stages):
    """Draws a plan for a fault. A third of the jobs are pipelines of this many stages."""
    rng = random.Random(f"{seed} {fault}")
    is_pipeline = fault == "stage imbalance" or rng.random() < 1 / 3
    phases = ["forward", "backward", "optimizer"]
    if fault != "rotating straggler":
        phases.append("data")
    onset = rng.randint(25, 35)
    return Plan(
        seed,
        fault,
        ranks,
        stages=stages if is_pipeline else 1,
        steps=onset + rng.randint(35, 50),
        onset=onset,
        rank=rng.randrange(ranks),
        phase=rng.choice(phases),
        cost=rng.uniform(_MIN_COST, _MAX_COST),
    )


def draw_many(first_seed, count, ranks, stages):
    """Yields `count` faulty plans, with the faults in turn, each followed by a healthy one."""
    faults = list(KINDS)
    for seed in range(first_seed, first_seed + count):
        for fault in (faults[seed % len(faults)], HEALTHY):
            yield draw(seed, fault, ranks, stages)
