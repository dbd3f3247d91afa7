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


def survive_group_signals() -> None:
    """Makes a process beside the child ignore the signals that are sent to the whole group."""
    for number in _FORWARDED:
        signal.signal(number, lambda number, frame: None)  # Its own children would inherit SIG_IGN.


class SignalForwarder:
    """Catches this process's signals, and passes on those that the child has not had itself.

    A second SIGTERM can cut short the checkpoint that the first one began.
    Terminals and schedulers signal the whole group, and a handler cannot tell that from a signal
    meant for this process alone. An idle *witness* in the group can: it dies of the first kind.
    """

    def __init__(self) -> None:
        """Catches signals from now on. Make it first, so that no signal orphans the child."""
        self._witness: subprocess.Popen[bytes] | None = None
        self._pending = deque[int]()
        self._previous_handlers = {
            number: signal.signal(number, lambda number, frame: self._pending.append(number))
            for number in _FORWARDED
            if signal.getsignal(number) != signal.SIG_IGN
        }

    def forward_until_exit(self, child: subprocess.Popen[bytes]) -> None:
        """Waits for the child to end, and passes signals on to it meanwhile."""
        self._witness = self._start_witness()
        while child.poll() is None:
            self._forward_pending(child)
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)

    def take_stop_request(self) -> bool:
        """Once the child has ended: whether a signal to end has come since the last call."""
        numbers = {self._pending.popleft() for _ in range(len(self._pending))}
        return bool(numbers - {signal.SIGUSR1, signal.SIGUSR2})

    def close(self) -> None:
        """Ends the witness, and puts the earlier handlers back."""
        self._stop_witness()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _forward_pending(self, child: subprocess.Popen[bytes]) -> None:
        """Sends the child each signal since the last call, unless it has had that too."""
        while self._pending:
            number = self._pending.popleft()
            was_sent_to_group = self._has_witnessed(number)
            with suppress(ProcessLookupError):
                if not was_sent_to_group or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(number)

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
        command = [sys.executable, "-ISc", _WITNESS]
        nowhere = subprocess.DEVNULL
        with suppress(OSError):  # The job may have used up its processes or its memory.
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        return None

    def _stop_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
