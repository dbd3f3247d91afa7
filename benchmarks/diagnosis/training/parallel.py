"""Spreads the model over the ranks, and runs its passes, in each of PyTorch's ways."""

from contextlib import nullcontext

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel


def _mesh(job, inner_name):
    if job.replicas == 1:
        return init_device_mesh("cpu", (job.ranks_per_replica,), mesh_dim_names=(inner_name,))
    if job.ranks_per_replica == 1:
        return init_device_mesh("cpu", (job.replicas,), mesh_dim_names=("dp",))
    shape = (job.replicas, job.ranks_per_replica)
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", inner_name))


class Layered:
    """DDP, FSDP2, tensor parallelism, and tensor parallelism within FSDP2."""

    def __init__(self, job, model):
        self.module = model
        self._parallelism = job.parallelism
        self._accumulation = job.accumulation
        if job.parallelism == "ddp":
            self.module = DistributedDataParallel(model)
            return
        mesh = _mesh(job, "tp")
        if job.ranks_per_replica > 1:
            for block in model.blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
        if job.replicas > 1:
            for unit in (*model.blocks, model):
                fully_shard(unit, mesh=mesh["dp"])

    def train(self, batch, is_last):
        """Adds a batch's gradients, and exchanges them if it is the step's last."""
        if self._parallelism == "fsdp":
            self.module.set_requires_gradient_sync(is_last)
            self.module.set_reshard_after_backward(is_last)
        holds_back = self._parallelism == "ddp" and not is_last
        with self.module.no_sync() if holds_back else nullcontext():
            loss = mse_loss(self.module(batch), batch) / self._accumulation
            loss.backward()
        return loss.detach()

    def evaluate(self, batch):
        self.module(batch)


class Pipeline:
    """One stage on each rank, under DDP if there are replicas."""

    def __init__(self, job, model):
        self._job = job
        self._mesh = _mesh(job, "pp")
        self.module = model
        if job.replicas > 1:
            self.module = DistributedDataParallel(model, process_group=self._mesh.get_group("dp"))
        self._stage_index = self._mesh.get_local_rank("pp")
        self._schedules = {}  # by a batch's shape, which is fixed for a stage

    def train(self, batch, is_last):
        losses = self._run(self._schedule_for(batch).step, batch)
        return losses[0].detach() if losses else torch.zeros(())

    def evaluate(self, batch):
        self._run(self._schedule_for(batch).eval, batch)

    def _run(self, passes, batch):
        losses = []
        if self._stage_index == 0:
            passes(batch)
        elif self._stage_index == self._job.ranks_per_replica - 1:
            passes(target=batch, losses=losses)
        else:
            passes()
        return losses

    def _schedule_for(self, batch):
        if batch.shape not in self._schedules:
            microbatch = batch.chunk(self._job.microbatches)[0]
            stage = pipelining.PipelineStage(
                self.module,
                self._stage_index,
                self._job.ranks_per_replica,
                torch.device("cpu"),
                input_args=microbatch.clone().requires_grad_(self._stage_index > 0),
                output_args=microbatch.clone().requires_grad_(),
                group=self._mesh.get_group("pp"),
            )
            schedule = getattr(pipelining, self._job.schedule)
            self._schedules[batch.shape] = schedule(stage, self._job.microbatches, mse_loss)
        return self._schedules[batch.shape]
