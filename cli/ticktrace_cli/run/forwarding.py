"""Passes signals on to a child, unless it has had them too."""

import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_WITNESS = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.stdin.read()"
_WITNESS_SECONDS = 0.1


def outlast_signals() -> None:
    """For a process beside the child, which gets whatever the whole group gets."""
    for number in _FORWARDED:
        signal.signal(number, lambda number, frame: None)  # Its own children would inherit SIG_IGN.


class Forwarder:
    """A second SIGTERM can cut short the checkpoint that the first one began.

    Terminals and schedulers signal the whole group, and a handler cannot tell that from a signal
    meant for this process alone. An idle process in the same group can: it dies of the first kind.
    """

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child, self._pending = child, deque[int]()
        self._before = {
            number: signal.signal(number, lambda number, frame: self._pending.append(number))
            for number in _FORWARDED
            if signal.getsignal(number) != signal.SIG_IGN
        }
        self._witness = self._start_witness()

    def pass_on(self) -> None:
        while self._pending:
            number = self._pending.popleft()
            to_the_group = self._has_witnessed(number)
            with suppress(ProcessLookupError):
                if not to_the_group or os.getpgid(self._child.pid) != os.getpgrp():
                    self._child.send_signal(number)

    def is_asked_to_end(self) -> bool:
        """For when the child has ended. It takes the signals that have come since the last call."""
        numbers = {self._pending.popleft() for _ in range(len(self._pending))}
        return bool(numbers - {signal.SIGUSR1, signal.SIGUSR2})

    def close(self) -> None:
        self._stop_witness()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _has_witnessed(self, number: int) -> bool:
        if not self._witness:
            return False
        with suppress(subprocess.TimeoutExpired):
            self._witness.wait(_WITNESS_SECONDS)
        code = self._witness.returncode
        if code is not None:
            self._stop_witness()
            self._witness = self._start_witness()
        return code == -number

    def _start_witness(self) -> subprocess.Popen[bytes] | None:
        command, nowhere = [sys.executable, "-ISc", _WITNESS], subprocess.DEVNULL
        with suppress(OSError):  # The job may have used up its processes or its memory.
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        return None

    def _stop_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
