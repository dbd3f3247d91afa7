"""Runs rounds of small training steps when told to, and prints the CPU time of a step."""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

STEPS = 20


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = nn.Linear(8, 8), *(nn.Identity() for _ in range(97)), nn.Linear(8, 1)
    model, criterion = DistributedDataParallel(nn.Sequential(*layers)), nn.MSELoss()
    optimizer, target = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(1)
    loader = iter(DataLoader(range(10**9), None, num_workers=1))
    batch, ballast = torch.ones(8), torch.zeros(4 << 20)

    def step(between):
        phases = (
            lambda _: next(loader),
            lambda _: criterion(model(batch), target),
            lambda loss: loss.backward(),
            lambda _: (optimizer.step(), optimizer.zero_grad()),
        )
        spent, result = 0, None
        for phase in phases:
            between()
            start = time.process_time_ns()
            result = phase(result)
            spent += time.process_time_ns() - start
        return spent

    for line in sys.stdin:
        if line.strip() == "capture":
            import ticktrace

            with ticktrace.profile(record_shapes=True, with_stack=True):
                step(lambda: None)
        # Real phases push the hooks out of the processor's caches.
        between = ballast.neg_ if line.strip() == "cold" else lambda: None
        print(statistics.median(step(between) for _ in range(STEPS)) / 1000, flush=True)


main()
