"""Forks that do a command's risky work, so that the command itself outlives whatever ends them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_transport.stats import WorkerStopped


def fork(work: Callable[[], int], error_prefix: str = "") -> BaseProcess:
    """Runs `work` in a fork, which is killed with this process. Call it before any thread starts.

    The exit code is what `work` returns, or 1 after an error, which is said after `error_prefix`.
    """

    def main() -> None:
        threading.Thread(target=_die_with_parent, daemon=True).start()
        try:
            sys.exit(work())
        except (BadInput, RetryLater, WorkerStopped, OSError) as error:
            console.say(f"{error_prefix}{error}")
            sys.exit(1)

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    return child


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
