"""Hooks that trace PyTorch and MindSpore with no change to the training loop.

`install` and `mindspore.Callback` are public. The modules that begin with `_` are internal.
"""

from __future__ import annotations

from ticktrace._compiler import skip_loaded_code
from ticktrace._imports import observe_import, when_imported
from ticktrace._shared.warn import report_fault
from ticktrace._stream import is_disabled, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

__all__ = ["install"]


def install() -> None:
    """Hook each framework that is imported, now or later. Calling it again does nothing.

    Call it before the model's optimizer and loaders are made. `ticktrace run` calls it for you.

    Example:
        import ticktrace.integrations

        ticktrace.integrations.install()
        train()
    """
    if process.has_framework_hooks or is_disabled():
        return
    process.has_framework_hooks = True
    when_imported("torch", lambda _: _install_or_warn("PyTorch", _install_pytorch))
    when_imported("mindspore", lambda _: _install_or_warn("MindSpore", _install_mindspore))
    when_imported("ray", lambda _: _install_or_warn("Ray", _install_ray))
    observe_import("torch", lambda: _begin_import("torch"))
    observe_import("mindspore", lambda: _begin_import("mindspore"))


def _begin_import(framework: str) -> Callable[[], None] | None:
    from ticktrace.integrations import _start_up

    return _start_up.begin_import(framework)


def _install_or_warn(framework: str, install_hooks: Callable[[], None]) -> None:
    try:
        install_hooks()
        skip_loaded_code()
    except Exception as error:
        report_fault(f"the hooks for {framework} are off", error)


def _install_pytorch() -> None:
    from ticktrace.integrations import _torch

    _torch.install()


def _install_mindspore() -> None:
    from ticktrace.integrations import _mindspore

    _mindspore.install()


def _install_ray() -> None:
    from ticktrace.integrations import _roles

    _roles.install_for_ray()
