"""The library's only output. `warnings` will not do: a filter can turn those into exceptions."""

from __future__ import annotations

import sys

from ticktrace._text import as_name

_MOST_WARNINGS = 50
_said: set[str] = set()


def fault(what: str, error: Exception) -> None:
    """Reports an error that was caught on the job's behalf, unless it is the job's own.

    A signal handler, such as a watchdog's, runs wherever the thread happens to be.
    """
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = error.__traceback__
    while frames:
        if frames.tb_frame.f_code in codes:
            raise error
        frames = frames.tb_next
    cause = as_name(error).partition("\n")[0]
    warn_once(what, f"{what}: {type(error).__name__}: {cause}")


def warn_once(topic: str, message: str) -> None:
    if topic in _said or len(_said) >= _MOST_WARNINGS:
        return
    _said.add(topic)
    try:  # noqa: SIM105 - contextlib is not worth its import time
        sys.stderr.write(f"ticktrace: {message}\n")
    except Exception:
        pass
