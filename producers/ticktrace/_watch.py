"""Has this process's stalls, signals and exit noted, and changes nothing that they do."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to load
import faulthandler
import os
import sys
from _thread import get_native_id

from ticktrace._collector import hooks_off
from ticktrace._shared import layout, tick_source
from ticktrace._shared.warn import report_fault
from ticktrace._writer import backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ticktrace._notes import Notes
    from ticktrace._ring import ProcessRing

_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_ENDING_SIGNALS = (
    *("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT"),
    *("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGPIPE", "SIGXCPU"),
)


class _NotedExit:
    """Stands in for `sys.exit` or `os._exit`. Like those, it does not bind as a method."""

    def __init__(self, original: Callable[..., NoReturn], module: str, note: Callable[[int], None]):
        self._original = original
        self._note = note
        self.__module__ = module
        self.__name__ = original.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        try:
            self._note(_exit_code(*args, *kwargs.values()))
        except Exception as error:
            report_fault("this process's exit may lack its details", error)
        finally:
            self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


class _Watch:
    """Watches one stream at a time. What it puts in place stays for the next, also in a child."""

    def __init__(self) -> None:
        # By group, the last collective that its device has completed. The hooks replace this.
        self.completed_collectives: Callable[[], dict[str, int]] = dict
        self._watched: tuple[int, ProcessRing, Notes] | None = None  # with the process's id
        self._watches_exits = False
        self._dump_signal = 0
        self._awaits_shipper = False

    def begin(self, ring: ProcessRing, notes: Notes, awaits_shipper: bool) -> None:
        """Watch this stream from now on, as far as TICKTRACE_HOOKS_OFF allows."""
        self._watched = (os.getpid(), ring, notes)
        self._awaits_shipper = awaits_shipper
        switched_off = hooks_off()
        try:
            notes.write()
            if switched_off.isdisjoint({"stacks", "all"}):
                self._prepare_dumps(ring)
                backend.watch_stalls(self._take_sample)
            if switched_off.isdisjoint({"exit", "all"}):
                self._watch_exits()
                ring.header[layout.SEES_SIGNALS] = tick_source.uses_extension
        except Exception as error:
            report_fault("a hang or a death of this process may lack its details", error)

    def _current(self) -> tuple[ProcessRing, Notes] | None:
        if self._watched and self._watched[0] == os.getpid():
            return self._watched[1:]
        return None

    def _prepare_dumps(self, ring: ProcessRing) -> None:
        """Borrow faulthandler's way of reading stacks without the GIL.

        It lends that only as a signal's handler. The signal is never sent, and is given back.
        """
        # Its first caller gets its one spare stack, which is for the main thread's overflows.
        can_borrow = tick_source.uses_extension and get_native_id() == os.getpid()
        if not self._dump_signal and can_borrow and hasattr(_signal, "SIGRTMAX"):
            numbers = range(_signal.SIGRTMAX - 2, _signal.SIGRTMIN, -1)
            self._dump_signal = next(filter(_has_no_handler, numbers), 0)
        fd = ring.lock_fd
        if self._dump_signal and fd is not None:
            faulthandler.register(self._dump_signal, fd, all_threads=True)
            backend.borrow_dumper(self._dump_signal, fd)

    def _take_sample(self) -> None:
        current = self._current()
        if not current:
            return
        _, notes = current
        try:
            notes.note_sample(self.completed_collectives())
        except Exception as error:
            report_fault("a stalled process may lack its stack", error)

    def _watch_exits(self) -> None:
        # Another handler may have taken ours for its predecessor, so none is wrapped again.
        if self._watches_exits:
            return
        self._watches_exits = True
        backend.watch_exit()
        for name in _CRASH_SIGNALS:
            backend.watch_signal(getattr(_signal, name), faulthandler.is_enabled())
        for name in _ENDING_SIGNALS:
            _watch_ending_signal(getattr(_signal, name))
        _signal.signal = _and_watch_again(_signal.signal)
        sys.excepthook = self._noting_exception(sys.excepthook)
        sys.exit = _NotedExit(sys.exit, "sys", lambda code: self._note_exit(code, is_final=False))
        os._exit = _NotedExit(os._exit, "os", lambda code: self._note_exit(code, is_final=True))

    def _noting_exception(self, original: Callable[..., object]) -> Callable[..., object]:
        """Exit handlers come late: after other threads, and often after the launcher's signal."""

        def excepthook(error_type: type, error: BaseException, traceback: object) -> object:
            current = self._current()
            if current and not hasattr(sys, "ps1"):
                current[1].note_error(error, is_uncaught=True)
            return original(error_type, error, traceback)

        return excepthook

    def _note_exit(self, code: int, is_final: bool) -> None:
        current = self._current()
        if not current:
            return
        ring, notes = current
        threading = sys.modules.get("threading")
        if is_final:
            ring.header[layout.EXIT_CODE] = layout.EXITED + code
        elif threading and threading.current_thread() is not threading.main_thread():
            return  # It ends only that thread.
        notes.note_exit(code)
        if is_final and self._awaits_shipper and ring.header[layout.ROLE] == layout.TRAINER:
            ring.await_shipper()


def _exit_code(status: object = None, *too_many: object) -> int:
    return status & 0xFF if isinstance(status, int) else int(status is not None)


def _has_no_handler(number: int) -> bool:
    return bool(_signal.getsignal(number) == _signal.SIG_DFL)


def _watch_ending_signal(number: int) -> None:
    # A job that handles any of the others may well go on.
    backend.watch_signal(number, number == _signal.SIGTERM)


def _and_watch_again(set_handler: Callable[[int, object], object]) -> Callable[..., object]:
    """Return `signal.signal`, after which the signal is still noted."""
    numbers = {getattr(_signal, name) for name in _ENDING_SIGNALS}

    def signal(number: int, handler: object, /) -> object:
        previous = set_handler(number, handler)
        if number in numbers:
            _watch_ending_signal(number)
        return previous

    return signal


watch = _Watch()
