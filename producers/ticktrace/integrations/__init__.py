"""Hooks that trace PyTorch and MindSpore with no change to the training loop.

`install` and `mindspore.Callback` are public. The modules that begin with `_` are internal.
"""

from __future__ import annotations

from ticktrace._compiler import skip_loaded_code
from ticktrace._imports import when_imported
from ticktrace._shared.warn import fault
from ticktrace._stream import disabled

__all__ = ["install"]

_installed = False


def install() -> None:
    """Hook each framework that is imported, now or later. Calling it again does nothing.

    Call it before the model's optimizer and loaders are made. `ticktrace run` calls it for you.
    """
    global _installed
    if not _installed and not disabled():
        _installed = True
        when_imported("torch", lambda _: _hook("PyTorch", "_torch"))
        when_imported("mindspore", lambda _: _hook("MindSpore", "_mindspore"))


def _hook(framework: str, module: str) -> None:
    from importlib import import_module

    try:
        import_module(f"{__name__}.{module}").install()
        skip_loaded_code()
    except Exception as error:
        fault(f"the hooks for {framework} are off", error)
