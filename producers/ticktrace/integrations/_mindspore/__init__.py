"""The hooks for MindSpore."""

from __future__ import annotations

import sys
from typing import Any

from ticktrace import _collector
from ticktrace.integrations import _checkpoints
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._mindspore import phases


def install() -> None:
    def hook(name: str) -> Hook:
        return Hook("MindSpore", name)

    hook("data").attach("mindspore.dataset.engine.iterators", phases.hook_data)
    hook("forward").attach("mindspore", phases.hook_cells)
    hook("backward").attach("mindspore", phases.hook_backward)
    hook("optimizer").attach("mindspore", phases.hook_updates)
    _collector.watch()
    hook("checkpoint").attach("mindspore", _hook_save)
    hook("mstx").attach("mindspore.profiler", _hook_mstx)


def _hook_save(hook: Hook, mindspore: Any) -> None:
    """Several of its modules have taken the function by name."""
    original = mindspore.save_checkpoint
    wrapper = hook.wrap(original, _checkpoints.begin)
    for name, module in list(sys.modules.items()):
        if name.startswith("mindspore") and vars(module).get("save_checkpoint") is original:
            vars(module)["save_checkpoint"] = wrapper


def _hook_mstx(hook: Hook, profiler: Any) -> None:
    """On Ascend, MindSpore's own profiler records these. Elsewhere they would do nothing."""
    from ticktrace._capture import mstx

    def forward(name: str) -> None:
        own, ours = getattr(profiler.mstx, name), getattr(mstx, name)
        choose = lambda *args, **kwargs: (own if profiler.mstx.enable else ours)(*args, **kwargs)  # noqa: E731
        setattr(profiler.mstx, name, staticmethod(choose))

    for name in mstx.__all__:
        forward(name)
