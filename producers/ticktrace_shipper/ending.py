"""Says how a process has ended, from its ring's header and its notes."""

import signal
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ticktrace._shared import layout
from ticktrace_schemas.rows import StreamState
from ticktrace_shipper.notes import Notes

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


def exit_code(header: Sequence[int], notes: Notes) -> int | None:
    """Returns the code that an ended process has exited with, if that is known."""
    if header[layout.EXIT_CODE]:
        return header[layout.EXIT_CODE] - layout.EXITED
    has_run_exit_handlers = header[layout.STATE] != layout.RUNNING
    return notes.exit.code if notes.exit and has_run_exit_handlers else None


def state(header: Sequence[int], notes: Notes) -> StreamState:
    """Returns the state of an ended process."""
    if header[layout.STATE] == layout.FINISHED:
        return StreamState.FAILED if exit_code(header, notes) else StreamState.FINISHED
    return StreamState.FAILED if header[layout.STATE] == layout.FAILED else StreamState.DEAD


def describe(
    header: Sequence[int], notes: Notes, is_alive: bool, oom_kills: Callable[[], dict[str, int]]
) -> tuple[int, dict[str, Any]]:
    """Returns the tick at which a process began to end, or 0, and the arguments of `process end`.

    There are none if it simply came to the end of its script. One that is alive may have raised.
    """
    args: dict[str, Any] = {}
    ticks = []
    code = None if is_alive else exit_code(header, notes)
    # An exit that was caught is no end.
    has_called_exit = notes.exit is not None and notes.exit.code == code
    if notes.exception and code != 0:
        args["exception"] = msgspec.to_builtins(notes.exception)
        ticks.append(args["exception"].pop("tick"))
    if notes.exit and has_called_exit:
        args["stack"] = notes.exit.stack
        ticks.append(notes.exit.tick)
    if code or has_called_exit:
        args["exit_code"] = code

    # A signal that comes while Python shuts down has not ended the training.
    if not is_alive and header[layout.STATE] == layout.RUNNING and code is None:
        if header[layout.FATAL_SIGNAL]:
            args |= describe_signal(header[layout.FATAL_SIGNAL])
            args["stack"] = notes.dumped_stack
        else:
            if header[layout.SEES_SIGNALS]:
                args["signal"] = signal.SIGKILL.name
            kills = oom_kills()
            if kills:
                args["oom_kills"] = kills
    elif "exception" in args and header[layout.FATAL_SIGNAL] % layout.FROM_PARENT == signal.SIGTERM:
        # It shows that the SIGTERM of a peer, whose end it has raised on, was meant for all.
        args |= describe_signal(header[layout.FATAL_SIGNAL])
    return next(iter(ticks), header[layout.END_TICK]), args


def describe_signal(noted: int) -> dict[str, Any]:
    """Returns the arguments for a word of the header that holds a signal."""
    is_from_parent, number = divmod(noted, layout.FROM_PARENT)
    return {"signal": _SIGNAL_NAMES.get(number, str(number)), "from_parent": bool(is_from_parent)}
