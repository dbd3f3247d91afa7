"""The trainer's side of its GPU's evidence: it starts the reader, and posts the allocator's use."""

from __future__ import annotations

import os
import sys

from ticktrace._shared import posts, ring_folder
from ticktrace._shared.interrupts import raise_if_from_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ticktrace._ring import ProcessRing

_STEPS_PER_ALLOCATOR_READING = 32  # A reading takes tens of microseconds.
# The folder that has this package has nvidia-ml-py too, where the job's own Python may lack both.
_READER_SOURCE = (
    "import sys; sys.path.append(sys.argv[1]);"
    " from ticktrace._device_reader import main; main(*sys.argv[2:])"
)


class DeviceWatch:
    """Follows the GPU that a stream trains on."""

    def __init__(self, ring: ProcessRing, cuda: Any, device: Any) -> None:
        """`cuda` is `torch.cuda`."""
        self._ring = ring
        self._cuda = cuda
        self._device = device
        self._step_count = 0
        self._has_allocator_counts = True

    def after_step(self) -> None:
        """Do what is due. A GPU that cannot be read is a blind spot, and no cause for a warning."""
        step_count = self._step_count
        self._step_count += 1
        if not step_count:
            self._start_reader()
        if step_count % _STEPS_PER_ALLOCATOR_READING == 0 and self._has_allocator_counts:
            self._post_allocated_bytes()

    def _post_allocated_bytes(self) -> None:
        try:
            sizes = self._cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]
            self._ring.header[posts.DEVICE_ALLOCATED_BYTES] = sizes["all"]["current"]
        except Exception as error:  # An allocator of the job's own has no counts.
            raise_if_from_handler(error)
            self._has_allocator_counts = False

    def _start_reader(self) -> None:
        import subprocess

        header = self._ring.header
        header[posts.DEVICE_PULSE] = posts.STARTING
        try:
            uuid = str(self._cuda.get_device_properties(self._device).uuid)
            packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
            reader = [_find_python(), "-c", _READER_SOURCE, packages, self._ring.path, uuid]
            # The shell exits at once, so the job has no child to wait for.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *reader],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=dict(os.environ, TICKTRACE_DISABLE="1"),
                start_new_session=True,
                check=False,
            )
        except Exception as error:
            raise_if_from_handler(error)
            header[posts.DEVICE_PULSE] = posts.UNREADABLE


def _find_python() -> str:
    """Return that of `ticktrace run`, which has nvidia-ml-py, or else the job's own."""
    launcher = os.environ.get(ring_folder.LAUNCHER_PYTHON_VARIABLE, "")
    if os.access(launcher, os.X_OK):  # It may have started a container that lacks it.
        return launcher
    if not os.path.basename(sys.executable).startswith("python"):
        raise FileNotFoundError("this Python is a part of another program")
    return sys.executable
