"""The ranks of one host, with tensor and data parallelism and loader workers, at a fixed pace.

The arguments are the ranks, the steps, the steps in a second, and a file for the rendezvous.
Rank 0 prints the number of each step as it ends. The ranks are forks, which start at once.
"""

import multiprocessing
import os
import sys
import time

import torch
import torch._dynamo  # An optimizer would import this in each rank.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ticktrace

_TENSOR_PARALLEL_RANKS = 2
_LOADER_WORKERS = 2
_LAYERS = 2
_WIDTH = 8


class SumOverGroup(torch.autograd.Function):
    """An all-reduce in the forward pass and in the backward pass, as in a tensor-parallel layer."""

    @staticmethod
    def forward(context, values, group):
        context.group = group
        dist.all_reduce(values, group=group)
        return values

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=context.group)
        return gradient, None


class Model(nn.Module):
    """Layers whose outputs are summed over a group."""

    def __init__(self, group):
        super().__init__()
        self._group = group
        self._layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))

    def forward(self, values):
        for layer in self._layers:
            values = SumOverGroup.apply(layer(values), self._group).tanh()
        return values


def train(rank, ranks, steps, steps_per_second, rendezvous):
    """Runs one rank."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    grid = torch.arange(ranks).reshape(-1, _TENSOR_PARALLEL_RANKS)
    tensor_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    data_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    model = DistributedDataParallel(Model(tensor_group), process_group=data_group)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(torch.ones(steps, _WIDTH), num_workers=_LOADER_WORKERS)
    began_at = time.monotonic()
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        ticktrace.counter("loss", loss.item())
        if rank == 0:
            print(step, flush=True)
        time.sleep(max(began_at + (step + 1) / steps_per_second - time.monotonic(), 0))
    dist.destroy_process_group()


def main():
    """Runs all ranks, and fails if any of them does."""
    ranks, steps, steps_per_second = map(int, sys.argv[1:4])
    arguments = (ranks, steps, steps_per_second, sys.argv[4])
    forks = multiprocessing.get_context("fork")
    workers = [forks.Process(target=train, args=(rank, *arguments)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


main()
