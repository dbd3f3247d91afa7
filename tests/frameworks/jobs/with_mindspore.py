"""MindSpore on two ranks: each collective that its CPU back end has, and data-parallel training."""

import json
from contextlib import suppress
from pathlib import Path

import mindspore
import numpy as np
from mindspore import communication, nn, ops
from mindspore.dataset import NumpySlicesDataset
from mindspore.mint import distributed

import ticktrace

mindspore.set_device("CPU")
mindspore.set_seed(0)
communication.init("mccl")
rank = communication.get_rank()
results = []


def values(count):
    return mindspore.Tensor(np.arange(count, dtype=np.float32) + rank)


def keep(*tensors):
    results.extend(tensor.asnumpy().tolist() for tensor in tensors)


ticktrace.init("kinds")
keep(ops.AllReduce()(values(1)))
keep(ops.AllGather()(values(2)))
keep(*ops.Broadcast(0)((values(3),)))
tensor = values(4)
distributed.all_reduce(tensor)
keep(tensor)
tensor = values(5)
ops.communication.all_reduce(tensor, async_op=True).wait()
keep(tensor)
distributed.broadcast(tensor, 1)
gathered = [values(6), values(6)]
distributed.all_gather(gathered, values(6))
keep(tensor, *gathered)
distributed.barrier()
communication.create_group("both", [0, 1])
keep(ops.AllReduce(group="both")(values(7)))
communication.destroy_group("both")
with suppress(RuntimeError):  # The group is gone, so the hooks record nothing under its name.
    keep(ops.AllReduce(group="both")(values(7)))
tensor = values(8)
# `send` looks this rank up under Ascend's name for the default group, on any back end.
distributed.distributed._GROUP_RANK_CACHE["hccl_world_group"] = rank
if rank == 0:
    distributed.send(tensor, 1)
else:
    distributed.recv(tensor, 0)
keep(tensor)

ticktrace.init("train")
network = nn.Dense(8, 8)
optimizer = nn.SGD(network.trainable_params())
reducer = nn.DistributedGradReducer(optimizer.parameters, mean=True, degree=2)
gradients_of = mindspore.grad(lambda x: network(x).square().mean(), None, optimizer.parameters)
rows = NumpySlicesDataset(np.full((12, 8), rank + 1, np.float32), shuffle=False).batch(4)
for (batch,) in rows.create_tuple_iterator(num_epochs=1):
    optimizer(reducer(gradients_of(batch)))
keep(*optimizer.parameters)

ticktrace.init("compiled")
all_reduce = ops.AllReduce()


@mindspore.jit
def doubled_sum(x):
    return all_reduce(x) * 2


keep(doubled_sum(values(2)))


class Reducing(nn.Cell):
    def __init__(self):
        super().__init__()
        self.reducer = reducer

    def construct(self, gradients):
        return self.reducer(gradients)


mindspore.set_context(mode=mindspore.GRAPH_MODE)
keep(*Reducing()((values(2), values(3))))
Path(f"results.{rank}.json").write_text(json.dumps(results))
