"""The hooks for MindSpore."""

from __future__ import annotations

import sys
from typing import Any

from ticktrace import _collector
from ticktrace.integrations import _checkpoints
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._mindspore import collectives, phases


def install() -> None:
    """Attach each hook to its module, once MindSpore has imported that."""

    def hook(name: str) -> Hook:
        return Hook("MindSpore", name)

    hook("data").attach("mindspore.dataset.engine.iterators", phases.hook_data)
    hook("forward").attach("mindspore", phases.hook_cells)
    hook("backward").attach("mindspore", phases.hook_backward)
    hook("optimizer").attach("mindspore", phases.hook_updates)
    hook("collectives").attach("mindspore", collectives.hook_primitives)
    _collector.watch()
    hook("checkpoint").attach("mindspore", _hook_save)
    hook("mstx").attach("mindspore.profiler", _hook_mstx)


def _hook_save(hook: Hook, mindspore: Any) -> None:
    """Wrap `save_checkpoint` in each of MindSpore's modules that has imported it by name."""
    original = mindspore.save_checkpoint
    wrapper = hook.wrap(original, _checkpoints.begin_save)
    for name, module in list(sys.modules.items()):
        if name.startswith("mindspore") and vars(module).get("save_checkpoint") is original:
            vars(module)["save_checkpoint"] = wrapper


def _hook_mstx(hook: Hook, profiler: Any) -> None:
    """Send MindSpore's marks and ranges to `ticktrace.mstx` whenever it does not record them.

    On Ascend, MindSpore's own profiler records them. Elsewhere they would do nothing.
    """
    from ticktrace._capture import mstx

    def redirect(name: str) -> None:
        original = getattr(profiler.mstx, name)
        replacement = getattr(mstx, name)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            function = original if profiler.mstx.enable else replacement
            return function(*args, **kwargs)

        setattr(profiler.mstx, name, staticmethod(dispatch))

    for name in mstx.__all__:
        redirect(name)
