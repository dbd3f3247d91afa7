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
LEAST_COST, MOST_COST = 0.13, 0.5  # of the job's time; the rules warn from 0.10


@dataclass(frozen=True)
class Plan:
    seed: int
    fault: str
    ranks: int
    stages: int
    steps: int
    onset: int
    rank: int
    phase: str
    cost: float

    @property
    def extra(self):
        """What has to be added to a step of 1, for it to cost that share."""
        return self.cost / (1 - self.cost)

    def stage_of(self, rank):
        return rank * self.stages // self.ranks

    def culprits(self, host_ranks):
        """None where the fault is not of any rank, or of all."""
        everyone = range(self.ranks)
        if self.fault == "stage imbalance":
            return [r for r in everyone if self.stage_of(r) == self.stage_of(self.rank)]
        if self.fault == "CPU saturation":
            return [r for r in everyone if r // host_ranks == self.rank // host_ranks]
        if self.fault in ("rotating straggler", "sequence imbalance", "slowdown"):
            return []
        return None if self.fault in ("garbage collection", "input starvation") else [self.rank]

    def is_met_by(self, findings, host_ranks):
        if self.fault == HEALTHY or not findings:
            return self.fault == HEALTHY and not findings
        first = findings[0]
        has_phase = self.fault != "straggler" or first["phase"] == self.phase
        has_ranks = self.culprits(host_ranks) in (None, first["ranks"])
        return first["kind"] == KINDS[self.fault] and has_ranks and has_phase


def draw(seed, fault, ranks, stages):
    """A third of the jobs are pipelines of this many stages."""
    chance = random.Random(f"{seed} {fault}")
    stages = stages if fault == "stage imbalance" or chance.random() < 1 / 3 else 1
    phases = ["forward", "backward", "optimizer", "data"]
    onset = chance.randint(25, 35)
    return Plan(
        seed,
        fault,
        ranks,
        stages,
        steps=onset + chance.randint(35, 50),
        onset=onset,
        rank=chance.randrange(ranks),
        phase=chance.choice(phases[:3] if fault == "rotating straggler" else phases),
        cost=chance.uniform(LEAST_COST, MOST_COST),
    )


def draw_many(first_seed, count, ranks, stages):
    """So many faulty jobs, the faults in turn, each followed by a healthy one."""
    faults = list(KINDS)
    for seed in range(first_seed, first_seed + count):
        for fault in (faults[seed % len(faults)], HEALTHY):
            yield draw(seed, fault, ranks, stages)
