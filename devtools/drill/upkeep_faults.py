"""Kills and stops a process that merges the job's files, or one that also expires them."""

import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from devtools.drill.archive import Archive

_MAX_WAIT_SECONDS = 10  # for a moment at which a merge or an expiry is half done


class Compactor:
    """One such process at a time. With `arguments`, see `devtools.drill.compactor`."""

    def __init__(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        self._command = [sys.executable, "-m", "devtools.drill.compactor", *arguments]
        self._environment = environment
        self._log = log

    def inject_until(
        self,
        is_over: threading.Event,
        archive: Archive,
        rng: random.Random,
        note_fault: Callable[[str], None],
    ) -> None:
        """Each process is stopped once or not at all, and then killed."""
        while not is_over.is_set():
            with self._log.open("a") as log:
                process = subprocess.Popen(
                    self._command, env=self._environment, stdout=subprocess.DEVNULL, stderr=log
                )
            try:
                if rng.random() < 0.5 and self._wait_for_work(is_over, archive, rng):
                    note_fault("stop")
                    process.send_signal(signal.SIGSTOP)
                    is_over.wait(rng.uniform(2, 20))
                    process.send_signal(signal.SIGCONT)
                if self._wait_for_work(is_over, archive, rng):
                    note_fault("kill")
                if process.poll() is not None:
                    raise RuntimeError(f"a compactor exited by itself; see {self._log}")
            finally:
                process.kill()
                process.wait()

    def _wait_for_work(
        self, is_over: threading.Event, archive: Archive, rng: random.Random
    ) -> bool:
        """Returns False if the drill has ended meanwhile."""
        is_over.wait(rng.uniform(3, 6))
        deadline = time.monotonic() + rng.uniform(0, _MAX_WAIT_SECONDS)
        while time.monotonic() < deadline and not is_over.wait(0.2) and not archive.is_half_done():
            pass
        return not is_over.is_set()
