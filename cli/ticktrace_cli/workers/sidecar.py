"""Keeps a shipper running inside its container, which never fails.

Kubernetes would count the container's restart against the Job, and could end the training for it.
"""

import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ticktrace_cli import console
from ticktrace_cli.workers import children
from ticktrace_cli.workers.group import Runnable, StopSignals
from ticktrace_cli.workers.supervising import PortTaken, run_until_stopped

_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SHIPPERS_SHARE = 0.85  # of the container's memory
_STACK_BYTES = 2 << 20
_SECONDS_AFTER_KILL = 1
_SECONDS_AFTER_ERROR = 5
_PORT_TAKEN = 3  # an exit code


def supervise(make_shipper: Callable[[], Runnable], host: str, port: int | None) -> None:
    """Runs one shipper after another. Returns after SIGTERM or SIGINT, once the rest is sent."""
    signals = StopSignals()

    def ship() -> int:
        _limit_memory()
        try:
            run_until_stopped([make_shipper()], False, host, port, signals)
        except PortTaken as error:
            console.say(str(error))
            return _PORT_TAKEN
        return 0

    while True:
        is_last = signals.received  # One that was killed may have left events in the rings.
        try:
            code = _run(ship, signals)
        except OSError as error:
            console.say(f"cannot start the shipper: {error}")
            code = 1
        if is_last or (signals.received and code in (0, 1)):
            return
        if code == _PORT_TAKEN:
            port = None
        ending = f"was killed by {signal.strsignal(-code)}" if code < 0 else "has stopped"
        console.say(f"the shipper {ending}; starting again")
        deadline = time.monotonic() + (_SECONDS_AFTER_KILL if code < 0 else _SECONDS_AFTER_ERROR)
        while not signals.received and time.monotonic() < deadline:
            time.sleep(0.1)


def _run(ship: Callable[[], int], signals: StopSignals) -> int:
    is_signalled = signals.received
    child = children.fork(ship)
    while child.exitcode is None:
        if signals.received and not is_signalled:
            child.terminate()
            is_signalled = True
        child.join(0.1)
    return child.exitcode


def _limit_memory() -> None:
    """Keeps this process below the container's limit, at which the kernel would kill them all."""
    with suppress(OSError, ValueError):  # There is no limit.
        max_resident = round(int(_MEMORY_LIMIT.read_text()) * _SHIPPERS_SHARE)
        # This limit also counts memory that is never touched, such as most of a thread's stack.
        usage = psutil.Process().memory_info()
        limit = max_resident + max(usage.data - usage.rss, 0)
        threading.stack_size(_STACK_BYTES)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
