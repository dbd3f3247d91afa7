"""A rank with the threads, the workers and the GPU of a real one, until its input is closed.

It makes 5 steps a second. Its workers and 8 of its threads wake as often, and the rest sleep.
"""

import multiprocessing
import select
import sys
import threading
import time
from types import SimpleNamespace

import ticktrace
from ticktrace._device import DeviceWatch
from ticktrace._stream import process

_STEP_SECONDS = 0.2
_THREADS = 64
_BUSY_THREADS = 8
_WORKERS = 4
_CUDA = SimpleNamespace(
    get_device_properties=lambda device: SimpleNamespace(uuid="whole"),
    memory_stats_as_nested_dict=lambda device: {"allocated_bytes": {"all": {"current": 1}}},
)


def wake_every(seconds):
    while True:
        time.sleep(seconds)


def main():
    forks = multiprocessing.get_context("fork")
    for _ in range(_WORKERS):
        forks.Process(target=wake_every, args=(_STEP_SECONDS,), daemon=True).start()
    for number in range(_THREADS):
        seconds = _STEP_SECONDS if number < _BUSY_THREADS else 3600
        threading.Thread(target=wake_every, args=(seconds,), daemon=True).start()
    stream = process.current()
    stream.resources.device = DeviceWatch(stream.ring, _CUDA, 0)
    is_closed = False
    while not is_closed:
        with ticktrace.step():
            stream.resources.input_elements += 4096
            is_closed = select.select([sys.stdin], [], [], _STEP_SECONDS)[0]


main()
