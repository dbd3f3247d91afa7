"""Runs a round of small training steps for each line of input, and prints a step's CPU time in us.

The line "cold" clears the processor's caches before each phase. "capture" first profiles one step.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

_STEPS_PER_ROUND = 20


def main():
    """Builds a deep, tiny model, and runs rounds until standard input closes."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = nn.Linear(8, 8), *(nn.Identity() for _ in range(97)), nn.Linear(8, 1)
    model = DistributedDataParallel(nn.Sequential(*layers))
    criterion = nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    target = torch.zeros(1)
    loader = iter(DataLoader(range(10**9), batch_size=None, num_workers=1))
    batch = torch.ones(8)
    ballast = torch.zeros(4 << 20)

    def step(before_phase):
        """Returns the CPU ns of a step. Each phase is given the result of the last."""
        phases = (
            lambda _: next(loader),
            lambda _: criterion(model(batch), target),
            lambda loss: loss.backward(),
            lambda _: (optimizer.step(), optimizer.zero_grad()),
        )
        spent_ns = 0
        result = None
        for phase in phases:
            before_phase()
            start = time.process_time_ns()
            result = phase(result)
            spent_ns += time.process_time_ns() - start
        return spent_ns

    for line in sys.stdin:
        mode = line.strip()
        if mode == "capture":
            import ticktrace

            with ticktrace.profile(record_shapes=True, with_stack=True):
                step(lambda: None)
        # Real phases push the hooks out of the processor's caches.
        before_phase = ballast.neg_ if mode == "cold" else lambda: None
        step_ns = statistics.median(step(before_phase) for _ in range(_STEPS_PER_ROUND))
        print(step_ns / 1000, flush=True)


main()
