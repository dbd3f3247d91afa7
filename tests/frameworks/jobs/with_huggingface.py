"""Hugging Face's Trainer with accumulation, evaluation and checkpoints, and then resumed."""

import torch
import torch.distributed as dist
from scenario import leave, scenario
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class NoteSteps(TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_begin(self, args, state, control, **kwargs):
        self.steps.append(state.global_step)


def train(name, max_steps, checkpoint=None):
    with scenario(name) as own:
        sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 16}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (40, 8))]
        arguments = TrainingArguments(
            "checkpoints",
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=max_steps,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=4,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32])
        trainer.add_callback(NoteSteps(own.steps))
        trainer.train(resume_from_checkpoint=checkpoint)
        own.results += model.parameters()


dist.init_process_group("gloo")
train("first", max_steps=6)
train("resumed", max_steps=12, checkpoint="checkpoints/checkpoint-4")
leave()
