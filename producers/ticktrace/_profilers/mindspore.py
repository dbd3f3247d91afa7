"""MindSpore's profiler, for a capture."""

from __future__ import annotations

import glob
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings

_AS_THEY_ARE = (
    *("with_stack", "profile_memory", "record_shapes", "data_process", "parallel_strategy"),
    *("sync_enable", "hbm_ddr", "pcie"),
)
_EXPERIMENTAL = (
    *("l2_cache", "mstx", "mstx_domain_include", "mstx_domain_exclude", "data_simplification"),
    *("sys_io", "sys_interconnection"),
)


class Profiler:
    def __init__(self, settings: CaptureSettings, folder: str) -> None:
        own, self._folder, self._export = sys.modules["mindspore"].profiler, folder, False
        if own.profiler_interface.ProfilerInterface.is_initialized:
            raise RuntimeError("the script's own profiler is running")
        analyse = own.tensorboard_trace_handler(folder)
        self._profile = own.profile(
            activities=[own.ProfilerActivity[name] for name in settings.activities],
            on_trace_ready=lambda profile: self._export and analyse(profile),
            experimental_config=own._ExperimentalConfig(
                profiler_level=own.ProfilerLevel[settings.profiler_level],
                aic_metrics=own.AicoreMetrics[settings.aic_metrics],
                host_sys=[own.HostSystem(name) for name in settings.host_sys],
                **{name: getattr(settings, name) for name in _EXPERIMENTAL},
            ),
            **{name: getattr(settings, name) for name in _AS_THEY_ARE},
        )

    def stop(self, export: bool, is_followed: bool) -> str | None:
        """The path of its Chrome trace. There is none if no operator ran."""
        self._export = export
        self._profile.stop()
        found = glob.glob(f"{glob.escape(self._folder)}/*/ASCEND_PROFILER_OUTPUT/trace_view.json")
        return found[0] if found else None
