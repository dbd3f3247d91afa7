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
from ticktrace_transport.stats import Stopped


def fork(work: Callable[[], int], failure: str = "") -> BaseProcess:
    """Its exit code is what `work` returns, or 1 after an error, which is told after `failure`.

    It is killed with this process. Call this before any thread is started.
    """

    def main() -> None:
        threading.Thread(target=_die_with_parent, daemon=True).start()
        try:
            sys.exit(work())
        except (BadInput, RetryLater, Stopped, OSError) as error:
            console.say(f"{failure}{error}")
            sys.exit(1)

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    return child


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
