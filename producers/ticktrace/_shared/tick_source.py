"""Which counter stamps events, and readings that tie it to the system's clocks."""

from __future__ import annotations

import os
import time

from ticktrace import _writer
from ticktrace._shared import layout


def best_clock() -> int:
    if not _writer.native:
        return layout.CLOCK_MONOTONIC
    machine = os.uname().machine
    if machine in ("aarch64", "arm64"):
        return layout.CLOCK_CNTVCT
    try:
        # The kernel leaves the TSC when it finds that cores disagree or that the rate varies.
        with open("/sys/devices/system/clocksource/clocksource0/current_clocksource", "rb") as file:
            trusted = file.read().strip() == b"tsc"
    except OSError:
        trusted = False
    return layout.CLOCK_TSC if machine == "x86_64" and trusted else layout.CLOCK_MONOTONIC


def read_anchor(clock: int) -> tuple[int, int, int]:
    """One instant as (tick, monotonic ns, wall ns)."""
    if clock != layout.CLOCK_MONOTONIC:
        from ticktrace._native import anchor

        return anchor()
    tries = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(5)]
    before, wall, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return after, after, wall + (after - before) // 2


def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def fence() -> None:
    """A memory barrier, where the C extension is built."""
    if _writer.native:
        _writer.backend.fence()
