"""Exceptions from signal handlers, such as a watchdog's.

A handler runs wherever the main thread happens to be, so its exception can come from any line of
this library. It belongs to the job, and must never be taken for a fault of ours.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_HAS_STAR_ARGS = 0x04  # inspect.CO_VARARGS


def raise_if_from_handler(error: BaseException) -> None:
    """Call this first, wherever an exception is caught on the job's behalf."""
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    entry = error.__traceback__
    while entry:
        if entry.tb_frame.f_code in codes or _was_given_its_caller(entry.tb_frame):
            raise error
        entry = entry.tb_next


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. That finds one that is no longer set."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_STAR_ARGS:
        rest = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return frame.f_back is not None and any(value is frame.f_back for value in arguments)
