"""The process of `ticktrace ship`, which stays on every training host and so has to be small.

The parser of the command line takes a fifth of a shipper's memory, and a module cannot be unloaded.
So once the flags are checked, the process replaces itself with a Python that runs `ship_main`.
"""

import gc
import json
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.supervising import run_until_stopped
from ticktrace_settings.settings import Settings

_MAIN = "ticktrace_cli.workers.ship_main"
# Unless the user has set these: no threads for linear algebra, and one heap for all threads.
_SMALL_PROCESS_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class ShipOptions(NamedTuple):
    """The flags of `ticktrace ship` that are not settings."""

    drain: bool
    exit_when_idle: bool
    sidecar: bool
    metrics_host: str
    metrics_port: int | None


def ship_in_small_process(settings: Settings, options: ShipOptions) -> None:
    """Becomes a new Python that ships, under the same pid. Where it cannot, it ships as it is."""
    if sys.executable and not options.drain:  # One that drains is soon gone.
        with suppress(OSError):
            command = [*_same_python(), "-m", _MAIN, "ship", json.dumps(options._asdict())]
            os.execve(sys.executable, command, _SMALL_PROCESS_VARIABLES | settings.environment())
    ship_here(settings, options)


def ship_here(settings: Settings, options: ShipOptions) -> None:
    """Ships in this process, until a signal comes or the options say to stop."""
    if options.sidecar:
        from ticktrace_cli.workers.sidecar import supervise

        supervise(lambda: wiring.shipper(settings), options.metrics_host, options.metrics_port)
    else:
        shipper = wiring.shipper(settings, options.exit_when_idle)
        gc.freeze()  # Collections then pass over all that the imports have made.
        run_until_stopped([shipper], options.drain, options.metrics_host, options.metrics_port)


def _same_python() -> list[str]:
    """Returns the start of a command for a Python that imports from where this one does."""
    if sys.flags.isolated:
        return [sys.executable, "-I"]
    return [sys.executable] if sys.path[0] == os.getcwd() else [sys.executable, "-P"]
