"""Captures: a framework's own profiler, run for chosen steps beside the always-on trace."""

from ticktrace._capture import mstx
from ticktrace._capture.profiles import profile
from ticktrace._compiler import skip_loaded_code
from ticktrace._shared.schedules import schedule

__all__ = ["mstx", "profile", "schedule"]

skip_loaded_code()
