"""PyTorch's own kinds of parallelism. The arguments name the ones to run."""

import sys

import torch
import torch.distributed as dist
from scenario import leave, scenario
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.data import DataLoader


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def make_model(tensor_mesh=None, data_mesh=None, shard_sequence=False):
    model = nn.Sequential(Block(), Block())
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if shard_sequence:
        plan = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
    if tensor_mesh:
        for block in model:
            parallelize_module(block, tensor_mesh, plan)
    if data_mesh:
        for part in (*model, model):
            fully_shard(part, mesh=data_mesh)
    return model


def train(own, model, run_passes=None):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for step, batch in enumerate(DataLoader(torch.randn(16, 4, 8), 4)):
        own.steps.append(step)
        optimizer.zero_grad()
        if run_passes:
            run_passes(batch)
        else:
            model(batch).square().mean().backward()
        optimizer.step()
    own.results += model.parameters()


def one_dimension(name):
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(name,))


def fsdp(own):
    train(own, make_model(data_mesh=one_dimension("dp")))


def tensor(own):
    train(own, make_model(one_dimension("tp")))


def sequence(own):
    train(own, make_model(one_dimension("tp"), shard_sequence=True))


def compiled(own):
    model = make_model(one_dimension("tp"), shard_sequence=True)
    train(own, torch.compile(model, backend="aot_eager", fullgraph=True))
    assert not counters["graph_break"]
    own.results.append(torch.tensor(counters["stats"]["unique_graphs"]))


def mesh(own):
    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    train(own, make_model(both["tp"], both["dp"]))


def pipeline(own):
    model = Block()
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)

    def run_passes(batch):
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=batch)

    train(own, model, run_passes)


dist.init_process_group("gloo")
for name in sys.argv[1:]:
    with scenario(name) as own:
        globals()[name](own)
leave()
