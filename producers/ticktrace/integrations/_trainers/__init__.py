"""The hooks for trainers: libraries that run a PyTorch training loop and count its steps.

A step's number is the trainer's count of the updates before it, so it goes on after a resume.
"""

from __future__ import annotations

from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._trainers import deepspeed, huggingface, lightning, megatron

# By the name that a warning gives the trainer: what attaches its hook.
_TRAINERS = {
    "Transformers": huggingface.attach,
    "Lightning": lightning.attach,
    "DeepSpeed": deepspeed.attach,
    "Megatron": megatron.attach,
}


def install() -> None:
    """Hook each trainer that is imported, now or later."""
    for name, attach in _TRAINERS.items():
        attach(Hook(name, "trainers"))
