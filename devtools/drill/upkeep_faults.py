"""Kills and stops a process that merges the job's files, or one that also expires them."""

import random
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from devtools.drill.compactor import WRITING

_MAX_WRITES = 25  # between two faults


class Compactor:
    """One such process at a time. For `arguments`, see `devtools.drill.compactor`."""

    def __init__(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        self._command = [sys.executable, "-m", "devtools.drill.compactor", *arguments]
        self._environment = environment
        self._log = log

    def inject_until(
        self, is_over: threading.Event, rng: random.Random, note_fault: Callable[[str], None]
    ) -> None:
        """Each process is stopped once or not at all, and then killed: each time before a write."""
        while not is_over.is_set():
            with self._log.open("a") as log:
                process = subprocess.Popen(
                    self._command,
                    bufsize=0,
                    env=self._environment,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            with process:
                try:
                    if rng.random() < 0.5 and self._wait_for_writes(process, is_over, rng):
                        process.send_signal(signal.SIGSTOP)
                        note_fault("stop")
                        is_over.wait(rng.uniform(2, 20))
                        process.send_signal(signal.SIGCONT)
                    if self._wait_for_writes(process, is_over, rng):
                        note_fault("kill")
                finally:
                    process.kill()

    def _wait_for_writes(
        self, process: subprocess.Popen[bytes], is_over: threading.Event, rng: random.Random
    ) -> bool:
        """Returns False if the drill has ended meanwhile."""
        assert process.stdout
        writes = rng.randint(1, _MAX_WRITES)
        while writes and not is_over.is_set():
            readable, _, _ = select.select([process.stdout], [], [], 0.2)
            if readable:
                line = process.stdout.readline().decode()
                if not line:
                    raise RuntimeError(f"a compactor exited by itself; see {self._log}")
                writes -= line.strip() == WRITING
        return not writes
