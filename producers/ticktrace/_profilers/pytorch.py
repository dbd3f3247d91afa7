"""PyTorch's profiler, for a capture."""

from __future__ import annotations

import gc
import os
import sys
import warnings
import weakref
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from ticktrace._profilers import cupti
from ticktrace._shared.warn import warn_once
from ticktrace._stream import process

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace.integrations._hooks import Hook

_NOT_PYTORCHS = ("l2_cache", "sys_interconnection", "hbm_ddr", "pcie", "parallel_strategy")
_scripts_own: weakref.WeakSet[Any] = weakref.WeakSet()
_starting = False


def watch_scripts_own(hook: Hook, module: Any) -> None:
    """A process has room for one profiler, and the script's own comes first."""

    def begin(profile: Any) -> None:
        if not _starting:
            _scripts_own.add(profile)
            for capture in process.stream.captures if process.stream else ():
                capture.give_way()
            cupti.withdraw()

    hook.patch(module.profile, "_prepare_trace", begin)
    hook.patch(module.profile, "__exit__", lambda profile, *error: _scripts_own.discard(profile))


class Profiler:
    def __init__(self, settings: CaptureSettings, folder: str) -> None:
        global _starting
        torch, self._folder = sys.modules["torch"], folder
        if _scripts_own or torch.autograd._profiler_enabled():
            raise RuntimeError("the script's own profiler is running")
        if ignored := [name for name in _NOT_PYTORCHS if getattr(settings, name)]:
            warn_once("not PyTorch's", f"PyTorch's profiler has no {', '.join(ignored)}")
        kinds = torch.profiler.ProfilerActivity
        device = _own_device(torch)
        on_device = device is not None and {"GPU", "NPU"} & set(settings.activities)
        on_host = "CPU" in settings.activities or not on_device
        self._profile = torch.profiler.profile(
            activities=[kinds.CPU] * on_host + [kinds.CUDA] * bool(on_device),
            record_shapes=settings.record_shapes,
            with_stack=settings.with_stack,
            profile_memory=settings.profile_memory,
        )
        _starting = True
        try:
            with warnings.catch_warnings(), _on(torch, device):
                warnings.simplefilter("ignore")  # They are about options that we do not use.
                self._profile.start()
        finally:
            _starting = False

    def stop(self, export: bool, is_followed: bool) -> str | None:
        """The path of its Chrome trace."""
        torch = sys.modules["torch"]
        device = _own_device(torch)
        _end_open_ranges(torch)
        # Only a CUDA call completes a teardown, and a profiler that starts meanwhile races with it.
        may_detach = device is not None and not is_followed
        with _on(torch, device), cupti.detaching(torch, may_detach):
            self._profile.stop()
        if not export:
            return None
        self._profile.export_chrome_trace(path := os.path.join(self._folder, "trace.json"))
        return path


def _own_device(torch: Any) -> int | None:
    """A GPU on which the process has a context. Without `set_device` it is not the current one."""
    if not torch.cuda.is_initialized():
        return None
    devices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    return next((device for device in devices if torch._C._cuda_hasPrimaryContext(device)), None)


def _on(torch: Any, device: int | None) -> Any:
    """The profiler synchronises the current device, which would create a context there."""
    return nullcontext() if device is None else torch.cuda.device(device)


def _end_open_ranges(torch: Any) -> None:
    """One that ended under a later profiler would write into this one's freed events.

    Steps turn inside the script's ranges, and inside the optimizer's if it has a closure. To end a
    range a second time does nothing.
    """
    kinds = [torch.autograd.profiler.record_function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for found in gc.get_referrers(*kinds):
        if type(found) in kinds and found.record is not None and found.run_callbacks_on_exit:
            torch.ops.profiler._record_function_exit._RecordFunction(found.record)
