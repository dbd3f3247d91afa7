"""Writes this process's notes, which `_shared/notes_file.py` describes."""

from __future__ import annotations

import gc
import os
import sys
from _thread import get_ident

from ticktrace._shared import frames, notes_file
from ticktrace._shared.text import encode
from ticktrace._shared.warn import report_fault
from ticktrace._writer import backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from ticktrace._ring import ProcessRing

_MAX_NOTES_CHARACTERS = 1 << 20


class Notes:
    """The notes of one stream."""

    def __init__(self, ring: ProcessRing) -> None:
        self.thread = get_ident()  # that trains
        self.exit_code = 0  # of the last call of `sys.exit`, unless a step has begun since
        self._ring = ring
        self._notes: dict[str, object] = {"version": notes_file.FORMAT_VERSION}

    def note_sample(self, completed: dict[str, int]) -> None:
        """Note where the thread that trains stands now."""
        stack = _stack_from(_current_frame(self.thread))
        self._notes["sample"] = {"tick": backend.now(), "stack": stack, "completed": completed}
        self.write()

    def note_error(self, error: BaseException, is_uncaught: bool = False) -> None:
        """Note the exception that ends the process. Only an uncaught one replaces an earlier."""
        if isinstance(error, SystemExit) or ("exception" in self._notes and not is_uncaught):
            return
        try:
            from ticktrace import _exceptions

            self._notes["exception"] = {"tick": backend.now(), **_exceptions.describe(error)}
            self.write()
        except Exception as fault:
            report_fault("this process's exception is not recorded", fault)

    def note_exit(self, code: int) -> None:
        """Note that the caller is about to exit, perhaps from the handler of an exception."""
        if "exit" in self._notes and code == self.exit_code:
            return  # `multiprocessing` follows the script's call with its own.
        self.exit_code = code
        stack = _stack_from(sys._getframe())
        self._notes["exit"] = {"tick": backend.now(), "code": code, "stack": stack}
        self.write()
        error = sys.exc_info()[1]
        if code and isinstance(error, Exception):
            self.note_error(error)

    def note_step(self) -> None:
        """Note that the calling thread trains, so any earlier exit or exception was caught."""
        if self.thread != get_ident() or "exit" in self._notes or "exception" in self._notes:
            self.thread = get_ident()
            self.exit_code = 0
            self._notes.pop("exit", None)
            self._notes.pop("exception", None)
            self.write()

    def write(self) -> None:
        """Replace the file's content, and with it any dump."""
        fd = self._ring.lock_fd
        if fd is None:
            return
        line = encode({**self._notes, "thread": self.thread}, _MAX_NOTES_CHARACTERS) + "\n"
        try:
            size = os.pwrite(fd, line.encode(), 0)
            os.ftruncate(fd, size)
            os.lseek(fd, size, os.SEEK_SET)
        except OSError:  # The folder is full.
            pass


def _current_frame(thread: int) -> FrameType | None:
    # Early releases of Python 3.11 can deadlock if they collect garbage during this call.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()


def _stack_from(frame: FrameType | None) -> list[str]:
    stack = []
    while frame:
        code = frame.f_code
        stack.append(frames.describe(code.co_name, code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames.shorten(stack)
