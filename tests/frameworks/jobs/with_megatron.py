"""Megatron Core's 1F1B schedule, gradient buffers and optimizer on two stages, and then resumed."""

import copy

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from scenario import leave, scenario
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

MICROBATCHES = 3
STEPS = 4


class OnCpu(TorchFunctionMode):
    """Makes on the CPU the tensors that Megatron asks for on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1:  # Clipping asserts on the name.
            return "torch.cuda.FloatTensor"
        return function(*args, **kwargs)


class Stage(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.Linear(8, 8)

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, batch):
        return self.layer(batch if self.received is None else self.received).tanh() * 2


def forward_step(batches, model):
    return model(next(batches).view(4, 2, 8)), lambda output: (output.square().mean(), {})


def train(name, checkpoint=None):
    with scenario(name) as own:
        config = TransformerConfig(
            num_layers=2,
            hidden_size=8,
            num_attention_heads=1,
            pipeline_model_parallel_size=2,
            pipeline_dtype=torch.float32,
            deallocate_pipeline_outputs=True,
            batch_p2p_sync=False,
        )
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), Stage(config))
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=1.0), [model])
        first_step = 0
        if checkpoint:
            first_step, weights, optimizer_state = checkpoint
            model.load_state_dict(weights)
            optimizer.load_state_dict(optimizer_state)
        batches = iter(DataLoader(torch.randn(STEPS * MICROBATCHES * 8, 8), 8))
        for step in range(first_step, first_step + STEPS):
            own.steps.append(step)
            model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=model,
                num_microbatches=MICROBATCHES,
                seq_length=4,
                micro_batch_size=2,
            )
            model.finish_grad_sync()
            optimizer.step()
        own.results += model.parameters()
    return copy.deepcopy((step + 1, model.state_dict(), optimizer.state_dict()))


torch.cuda.current_device = lambda: "cpu"
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
with OnCpu():
    train("resumed", checkpoint=train("first"))
leave()
