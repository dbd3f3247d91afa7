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

_UNSUPPORTED_SETTINGS = ("l2_cache", "sys_interconnection", "hbm_ddr", "pcie", "parallel_strategy")

_script_profilers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that are running
_is_starting_ours = False


def on_profiler_start(profile: Any) -> None:
    """Make way if the profiler that is starting is the script's own: a process has room for one."""
    if _is_starting_ours:
        return
    _script_profilers.add(profile)
    stream = process.stream
    if stream:
        for capture in stream.captures:
            capture.give_way()
    cupti.unset_teardown()


def on_profiler_exit(profile: Any, *exception: object) -> None:
    """Note that a profiler has stopped, so that captures may run again."""
    _script_profilers.discard(profile)


class PyTorchProfiler:
    """A run of `torch.profiler.profile`, as a `FrameworkProfiler`."""

    def __init__(self, settings: CaptureSettings, folder: str) -> None:
        global _is_starting_ours
        torch = sys.modules["torch"]
        self._folder = folder
        if _script_profilers or torch.autograd._profiler_enabled():
            raise RuntimeError("the script's own profiler is running")
        ignored = [name for name in _UNSUPPORTED_SETTINGS if getattr(settings, name)]
        if ignored:
            warn_once("not PyTorch's", f"PyTorch's profiler has no {', '.join(ignored)}")
        device = _device_in_use(torch)
        self._profile = torch.profiler.profile(
            activities=_activities(torch, settings, has_device=device is not None),
            record_shapes=settings.record_shapes,
            with_stack=settings.with_stack,
            profile_memory=settings.profile_memory,
        )
        _is_starting_ours = True
        try:
            with warnings.catch_warnings(), _make_current(torch, device):
                warnings.simplefilter("ignore")  # They are about options that we do not use.
                self._profile.start()
        finally:
            _is_starting_ours = False

    def stop(self, export: bool, is_followed: bool) -> str | None:
        """Stop, and return the path of a Chrome trace if `export` is true."""
        torch = sys.modules["torch"]
        device = _device_in_use(torch)
        _end_open_ranges(torch)
        # Only a CUDA call completes a teardown, and a profiler that starts meanwhile races with it.
        may_detach = device is not None and not is_followed
        with _make_current(torch, device), cupti.detaching(torch, may_detach):
            self._profile.stop()
        if not export:
            return None
        path = os.path.join(self._folder, "trace.json")
        self._profile.export_chrome_trace(path)
        return path


def _activities(torch: Any, settings: CaptureSettings, has_device: bool) -> list[Any]:
    """Return PyTorch's activities for the settings. If none would be left, that is the CPU."""
    on_device = has_device and ("GPU" in settings.activities or "NPU" in settings.activities)
    activities = []
    if "CPU" in settings.activities or not on_device:
        activities.append(torch.profiler.ProfilerActivity.CPU)
    if on_device:
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    return activities


def _device_in_use(torch: Any) -> int | None:
    """Return a GPU on which the process has a context. Without `set_device` it is not current."""
    if not torch.cuda.is_initialized():
        return None
    devices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    return next((device for device in devices if torch._C._cuda_hasPrimaryContext(device)), None)


def _make_current(torch: Any, device: int | None) -> Any:
    """Return a block in which `device` is the current one.

    The profiler synchronises the current device, which would create a context on any other.
    """
    return nullcontext() if device is None else torch.cuda.device(device)


def _end_open_ranges(torch: Any) -> None:
    """End every open `record_function`, before the profiler that it belongs to stops.

    One that ended under a later profiler would write into this one's freed events. Steps turn
    inside the script's ranges, and inside the optimizer's if it has a closure. To end a range a
    second time does nothing.
    """
    range_types = [torch.autograd.profiler.record_function]
    for range_type in range_types:  # The list grows, so this reaches every subclass.
        range_types += range_type.__subclasses__()
    instances = [item for item in gc.get_referrers(*range_types) if type(item) in range_types]
    for instance in instances:
        if instance.record is not None and instance.run_callbacks_on_exit:
            torch.ops.profiler._record_function_exit._RecordFunction(instance.record)
