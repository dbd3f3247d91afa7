"""DeepSpeed's ZeRO with accumulation and a checkpoint, resumed, and with an overflow."""

import deepspeed
import torch
import torch.distributed as dist
from scenario import leave, scenario
from torch import nn
from torch.utils.data import DataLoader

# Its shared-memory collectives are compiled at run time, and would go around Gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def train(name, stage, resume=False, overflow_at=None):
    with scenario(name) as own:
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
            "bf16": {"enabled": overflow_at is not None, "check_grad_overflow": True},
        }
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if resume:
            engine.load_checkpoint("first")
        torch.manual_seed(dist.get_rank())
        for batch in DataLoader(torch.randn(16, 8, dtype=model[0].weight.dtype), 2):
            loss = engine(batch).square().mean()
            if engine.global_steps == overflow_at:
                loss = loss * torch.inf
            if engine.is_gradient_accumulation_boundary():
                own.steps.append(engine.global_steps)
            engine.backward(loss)
            engine.step()
        assert engine.skipped_steps == (overflow_at is not None)
        engine.save_checkpoint(name)
        own.results += model.parameters()
        engine.destroy()


dist.init_process_group("gloo")
train("first", stage=2)
train("resumed", stage=2, resume=True)
train("overflow", stage=1, overflow_at=1)
leave()
