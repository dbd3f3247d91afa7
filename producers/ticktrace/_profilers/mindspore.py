"""MindSpore's profiler, for a capture."""

from __future__ import annotations

import glob
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings

# The settings that are passed on unchanged, to `profile` and to its `_ExperimentalConfig`.
_PROFILE_SETTINGS = (
    "with_stack",
    "profile_memory",
    "record_shapes",
    "data_process",
    "parallel_strategy",
    "sync_enable",
    "hbm_ddr",
    "pcie",
)
_EXPERIMENTAL_SETTINGS = (
    "l2_cache",
    "mstx",
    "mstx_domain_include",
    "mstx_domain_exclude",
    "data_simplification",
    "sys_io",
    "sys_interconnection",
)


class MindSporeProfiler:
    """A run of `mindspore.profiler.profile`, as a `FrameworkProfiler`."""

    def __init__(self, settings: CaptureSettings, folder: str) -> None:
        profiler = sys.modules["mindspore"].profiler
        if profiler.profiler_interface.ProfilerInterface.is_initialized:
            raise RuntimeError("the script's own profiler is running")
        self._folder = folder
        self._should_export = False
        self._write_trace = profiler.tensorboard_trace_handler(folder)
        experimental_settings = {name: getattr(settings, name) for name in _EXPERIMENTAL_SETTINGS}
        profile_settings = {name: getattr(settings, name) for name in _PROFILE_SETTINGS}
        self._profile = profiler.profile(
            activities=[profiler.ProfilerActivity[name] for name in settings.activities],
            on_trace_ready=self._on_trace_ready,
            experimental_config=profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel[settings.profiler_level],
                aic_metrics=profiler.AicoreMetrics[settings.aic_metrics],
                host_sys=[profiler.HostSystem(name) for name in settings.host_sys],
                **experimental_settings,
            ),
            **profile_settings,
        )

    def stop(self, export: bool, is_followed: bool) -> str | None:
        """Stop, and return the path of a Chrome trace. There is none if no operator ran."""
        self._should_export = export
        self._profile.stop()
        paths = glob.glob(f"{glob.escape(self._folder)}/*/ASCEND_PROFILER_OUTPUT/trace_view.json")
        return paths[0] if paths else None

    def _on_trace_ready(self, profile: Any) -> None:
        if self._should_export:
            self._write_trace(profile)
