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
    """Raise `error` again if it came out of a signal handler.

    Call this first, wherever an exception is caught on the job's behalf.
    """
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers]  # inside a `partial`
    handler_codes = {getattr(function, "__code__", None) for function in functions}
    traceback = error.__traceback__
    while traceback:
        frame = traceback.tb_frame
        if frame.f_code in handler_codes or _was_passed_its_caller(frame):
            raise error
        traceback = traceback.tb_next


def _was_passed_its_caller(frame: FrameType) -> bool:
    """Whether one of a frame's positional arguments is the frame that called it.

    A handler is passed the frame that it interrupts, so this finds one that is no longer set.
    """
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_STAR_ARGS:
        star_name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        star_arguments = frame.f_locals.get(star_name)
        if type(star_arguments) is tuple:
            arguments += star_arguments
    return frame.f_back is not None and any(value is frame.f_back for value in arguments)
