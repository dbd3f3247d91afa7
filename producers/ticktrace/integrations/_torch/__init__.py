"""The hooks for PyTorch."""

from __future__ import annotations

from typing import Any

from ticktrace import _collector
from ticktrace._profilers import pytorch as profiler
from ticktrace.integrations import _checkpoints
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._torch import collectives, cuda, ddp, loaders, phases


def install() -> None:
    def hook(name: str) -> Hook:
        return Hook("PyTorch", name)

    hook("data").attach("torch.utils.data.dataloader", loaders.hook_wait)
    hook("loader").attach("torch.utils.data.dataloader", loaders.hook_workers)
    hook("forward").attach("torch", phases.hook_forward)
    hook("backward").attach("torch", phases.hook_backward)
    hook("optimizer").attach("torch", phases.hook_optimizers)
    _collector.watch()
    hook("cuda").attach("torch.cuda", cuda.attach)
    hook("profiler").attach("torch.autograd.profiler", profiler.watch_scripts_own)
    if not (communication := hook("collectives")).off:
        communication.attach("torch.distributed.distributed_c10d", collectives.hook_groups)
        hook("ddp").attach("torch.nn.parallel.distributed", ddp.hook_reducers)
    saves = hook("checkpoint")
    saves.attach("torch", _hook_save)
    saves.attach("torch.distributed.checkpoint", _hook_sharded_save)
    saves.attach("safetensors.torch", lambda h, m: h.patch(m, "save_file", _checkpoints.begin))


def _hook_save(hook: Hook, torch: Any) -> None:
    hook.patch(torch.serialization, "save", _checkpoints.begin)
    torch.save = torch.serialization.save
    phases.keep_scriptable(torch, torch.save)


def _hook_sharded_save(hook: Hook, checkpoint: Any) -> None:
    for name in ("save", "async_save"):
        hook.patch(checkpoint.state_dict_saver, name, _checkpoints.begin)
        setattr(checkpoint, name, getattr(checkpoint.state_dict_saver, name))
