"""Which counter stamps events, and readings that tie it to the system's clocks.

Only the C extension can read a hardware counter, so this module also decides whether it is used.
"""

from __future__ import annotations

import os
import sys
import time

from ticktrace._shared import layout

_KERNEL_CLOCK_SOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_ANCHOR_TRIES = 5

# A free-threaded Python would load an abi3 extension that was copied in, and crash.
_is_free_threaded = "t" in getattr(sys, "abiflags", "")
uses_extension = os.environ.get("TICKTRACE_WRITER") != "python" and not _is_free_threaded
if uses_extension:
    try:
        from ticktrace._native import fence as _native_fence
    except ImportError:
        uses_extension = False


def best_clock() -> int:
    """Return the code of the cheapest counter that this process can read and trust."""
    if not uses_extension:
        return layout.CLOCK_MONOTONIC
    machine = os.uname().machine
    if machine in ("aarch64", "arm64"):
        return layout.CLOCK_CNTVCT
    if machine == "x86_64" and _kernel_trusts_tsc():
        return layout.CLOCK_TSC
    return layout.CLOCK_MONOTONIC


def _kernel_trusts_tsc() -> bool:
    """The kernel stops using the TSC when it finds that cores disagree or that the rate varies."""
    try:
        with open(_KERNEL_CLOCK_SOURCE, "rb") as file:
            return file.read().strip() == b"tsc"
    except OSError:
        return False


def read_anchor(clock: int) -> tuple[int, int, int]:
    """Return the present instant as (tick of `clock`, monotonic ns, wall ns)."""
    if clock != layout.CLOCK_MONOTONIC:
        from ticktrace._native import anchor

        return anchor()
    # Any one reading may be preempted, so the quickest of several is used.
    readings = [
        (time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(_ANCHOR_TRIES)
    ]
    before_ns, wall_ns, after_ns = min(readings, key=lambda reading: reading[2] - reading[0])
    return after_ns, after_ns, wall_ns + (after_ns - before_ns) // 2


def boot_id() -> str:
    """Return the kernel's id for this boot of the host, or "" where there is none."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def fence() -> None:
    """Issue a full memory barrier. Without the C extension this does nothing."""
    if uses_extension:
        _native_fence()
