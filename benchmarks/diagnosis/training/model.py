"""A small model, whose layers do real arithmetic and sleep for the rest of a device's time."""

import random
import time

import torch
from torch import nn

from benchmarks.diagnosis.jobs import TABLE_LOOKUPS


class Device:
    """Stands in for an accelerator: its time grows with the tokens, and has some noise."""

    def __init__(self, job, rank):
        self._rng = random.Random(f"device {job.seed} {rank}")
        self._jitter = job.jitter
        tokens = job.batch_size * job.length * job.accumulation
        seconds = job.device_seconds * self._rng.uniform(0.99, 1.01)
        if job.is_pipeline:  # The step also has the time in which the pipeline fills and drains.
            seconds *= job.microbatches / (job.microbatches + job.ranks_per_replica - 1)
        # A backward pass takes twice as long as a forward pass.
        self._token_seconds = seconds / (3 * job.blocks * tokens)
        self.slowness = 1.0

    def work(self, tensor, passes):
        tokens = tensor.shape[0] * tensor.shape[1]
        noise = self._rng.lognormvariate(0, self._jitter)
        time.sleep(passes * tokens * self._token_seconds * self.slowness * noise)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device):
        context.device = device
        device.work(tensor, passes=1)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        context.device.work(gradient, passes=2)
        return gradient, None


class Block(nn.Module):
    """A residual feed-forward layer."""

    def __init__(self, width, device):
        super().__init__()
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        self._device = device

    def forward(self, tensor):
        return _Kernel.apply(tensor + self.down(self.up(tensor).relu()), self._device)


def _scale(tensor, version):
    return tensor * (1 + version / 1e6)


class Model(nn.Module):
    """The whole model, or one stage of a pipeline."""

    def __init__(self, job, device, table):
        super().__init__()
        self.blocks = nn.ModuleList(Block(job.width, device) for _ in range(job.blocks))
        self._table = table
        passes = job.microbatches if job.is_pipeline else job.accumulation
        self._lookups = TABLE_LOOKUPS // passes
        self._scale = _scale
        if job.is_compiled:
            torch._dynamo.config.recompile_limit = 1000
            torch._dynamo.config.accumulated_recompile_limit = 1000
            self._scale = torch.compile(_scale, backend="eager", dynamic=False)
        self.is_compiled = job.is_compiled
        self.versions = [0]  # The compiled function is specialised on each of these numbers.

    def forward(self, tensor):
        if self._table:
            tensor = tensor + self._table.look_up(self._lookups)
        if self.is_compiled and self.training:
            for version in self.versions:
                # One token's shape is always the same, so only a new version recompiles.
                tensor = tensor + self._scale(tensor[0, 0].clone(), version)
        for block in self.blocks:
            tensor = block(tensor)
        return tensor
