"""Reads one GPU through NVML, and posts that in its trainer's ring, for as long as that lives.

It is a process of its own beside the trainer. A sidecar sees no GPU, a call of NVML may block or
crash, and a thread in the trainer would take the GIL for each call.
"""

from __future__ import annotations

import mmap
import os
import signal
import time
from contextlib import suppress

from ticktrace._shared import layout, posts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MIN_PERIOD_SECONDS = 0.5
_MAX_PERIOD_SECONDS = 5.0
_CPU_SHARE = 0.0001  # of a core. Where readings cost more, they come less often.
_READINGS_PER_SLOW_ONE = 4  # of the temperature and the memory's errors
_MAX_XIDS_PER_READING = 64
_MAX_BLOCKED_SECONDS = 120


class _Gpu:
    """One GPU. What it does not support stays 0, and is not asked for again."""

    def __init__(self, nvml: Any, uuid: str, header: memoryview) -> None:
        self._nvml = nvml
        self._header = header
        self._unsupported: set[int] = set()  # words of the header
        self._first_counts: dict[int, int] = {}  # by word
        nvml.nvmlInit()
        try:
            self._instance = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            self._gpu = self._instance
        except nvml.NVMLError:  # An instance of MIG has its own memory, and shares all else.
            self._instance = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            self._gpu = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._instance)
        self._xids = None
        with suppress(nvml.NVMLError):
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._gpu, nvml.nvmlEventTypeXidCriticalError, events)
            self._xids = events
        self._post(posts.DEVICE_MAX_CLOCK_MHZ, nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)

    def read(self, is_slow_one: bool) -> None:
        """Post a reading. Raises NVMLError if the GPU is lost."""
        nvml = self._nvml
        self._post_xids()
        self._post(posts.DEVICE_CLOCK_MHZ, nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        # Drivers before 535 lack the newer name, `nvmlDeviceGetCurrentClocksEventReasons`.
        self._post(posts.DEVICE_THROTTLE_REASONS, nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        memory = self._ask(posts.DEVICE_MEMORY_BYTES, nvml.nvmlDeviceGetMemoryInfo, self._instance)
        if memory:
            self._header[posts.DEVICE_MEMORY_BYTES] = memory.total - memory.free
            self._header[posts.DEVICE_MEMORY_LIMIT_BYTES] = memory.total
        if is_slow_one:
            sensor = nvml.NVML_TEMPERATURE_GPU
            self._post(posts.DEVICE_TEMPERATURE_CELSIUS, nvml.nvmlDeviceGetTemperature, sensor)
            self._post_errors(posts.DEVICE_ECC_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)
            self._post_errors(posts.DEVICE_ECC_UNCORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)

    def _ask(self, word: int, function: Callable[..., Any], *arguments: object) -> Any:
        if word in self._unsupported:
            return None
        nvml = self._nvml
        try:
            return function(*arguments)
        except (
            nvml.NVMLError_NotSupported,
            nvml.NVMLError_NoPermission,
            nvml.NVMLError_FunctionNotFound,
        ):
            self._unsupported.add(word)
            return None

    def _post(self, word: int, function: Callable[..., int], *arguments: object) -> None:
        self._header[word] = self._ask(word, function, self._gpu, *arguments) or 0

    def _post_errors(self, word: int, kind: int) -> None:
        """Those from before the job are not the job's."""
        nvml = self._nvml
        read = nvml.nvmlDeviceGetTotalEccErrors
        count = self._ask(word, read, self._gpu, kind, nvml.NVML_VOLATILE_ECC)
        if count is not None:
            self._header[word] = count - self._first_counts.setdefault(word, count)

    def _post_xids(self) -> None:
        if self._xids is None:
            return
        with suppress(self._nvml.NVMLError):  # a timeout, once there are no more
            for _ in range(_MAX_XIDS_PER_READING):
                event = self._nvml.nvmlEventSetWait_v2(self._xids, 0)
                self._header[posts.DEVICE_LAST_XID] = event.eventData
                self._header[posts.DEVICE_XIDS] += 1


def main(ring_path: str, uuid: str) -> None:
    """Serve a ring until its process has ended."""
    with open(ring_path, "r+b") as ring:
        header = memoryview(mmap.mmap(ring.fileno(), layout.HEADER_SIZE)).cast("q")
    lock = os.open(ring_path.removesuffix(".ring") + ".lock", os.O_RDWR)
    # The alarm ends a reader that the driver holds for good, whatever the job does with its own.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.alarm(_MAX_BLOCKED_SECONDS)
    try:
        import pynvml  # type: ignore[import-untyped]

        gpu = _Gpu(pynvml, uuid, header)
        _serve(gpu, pynvml.NVMLError, header, lock)
    except Exception:
        header[posts.DEVICE_PULSE] = posts.UNREADABLE
        raise


def _serve(gpu: _Gpu, nvml_error: type[Exception], header: memoryview, lock: int) -> None:
    count = 0
    period_seconds = _MIN_PERIOD_SECONDS
    cpu_seconds = time.process_time()
    while _is_held(lock):
        signal.alarm(_MAX_BLOCKED_SECONDS)
        try:
            gpu.read(is_slow_one=count % _READINGS_PER_SLOW_ONE == 0)
            posts.beat(header, posts.DEVICE_PULSE)
        except nvml_error:
            header[posts.DEVICE_PULSE] = posts.UNREADABLE
        time.sleep(period_seconds)
        count += 1
        if count % _READINGS_PER_SLOW_ONE == 0:
            cost_seconds = (time.process_time() - cpu_seconds) / _READINGS_PER_SLOW_ONE
            cpu_seconds = time.process_time()
            period_seconds = max(cost_seconds / _CPU_SHARE, _MIN_PERIOD_SECONDS)
            period_seconds = min(period_seconds, _MAX_PERIOD_SECONDS)


def _is_held(lock: int) -> bool:
    try:
        os.lockf(lock, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False
