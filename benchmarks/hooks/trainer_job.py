"""Hugging Face's Trainer on a tiny GPT-2. It answers each request with a step's CPU time in us."""

import os
import statistics
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class TakingTurns(TrainerCallback):
    """Trains for as many steps as each request says."""

    def __init__(self):
        self._requests = Path(os.environ["TURNS"], "requests").open()  # noqa: SIM115
        self._answers = Path(os.environ["TURNS"], "answers").open("w")  # noqa: SIM115
        self._steps = int(self._requests.readline())
        self._ends_ns = []

    def on_step_end(self, args, state, control, **kwargs):
        self._ends_ns.append(time.process_time_ns())
        if len(self._ends_ns) <= self._steps:
            return
        pairs = zip(self._ends_ns, self._ends_ns[1:], strict=False)
        step_ns = statistics.median(end - start for start, end in pairs)
        print(step_ns / 1000, file=self._answers, flush=True)
        self._ends_ns = []
        self._steps = int(self._requests.readline() or 0)
        control.should_training_stop = not self._steps


def main():
    """Trains until the requests end."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
    with_ddp = bool(os.environ["WITH_DDP"])
    if not with_ddp:  # The Trainer takes these as the order to use DDP, even at one rank.
        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            del os.environ[name]
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 16}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (20_000, 8))]
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, max_steps=10**6, **quiet
    )
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[TakingTurns()])
    trainer.train()
    assert (trainer.model_wrapped is not model) == with_ddp


main()
