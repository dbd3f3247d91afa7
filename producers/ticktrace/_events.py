"""Marks, counters, flows and ranges."""

from __future__ import annotations

from ticktrace._shared import layout
from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import as_name
from ticktrace._shared.warn import warn_once
from ticktrace._stream import process
from ticktrace._writer import backend, span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import SupportsFloat


def mark(name: str, category: str = "user", **args: object) -> None:
    """Record an instant, with any arguments.

    Example:
        ticktrace.mark("lr changed", rate=0.001)
    """
    span(_plain_name(name), category, **args)._instant(layout.MARK, 0, 0.0)


def counter(name: str, value: SupportsFloat, category: str = "user") -> None:
    """Record a number. `float(value)` is taken, which for a GPU tensor waits for the device.

    Example:
        ticktrace.counter("loss", loss)
    """
    if process.current() is None and process.is_off:
        return
    try:
        number = float(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise_if_from_handler(error)
        topic = f"counter {as_name(name)!r}"
        warn_once(topic, f"{topic} is not recorded: {as_name(error)}")
        return
    span(_plain_name(name), category)._instant(layout.COUNTER, 0, number)


def flow_start(key: int | str, name: str = "flow", scope: str = "job") -> None:
    """Start an arrow to each `flow_end` with the same key, name and scope.

    The scope says where the key is unique: in the "job", in this "rank", or in this "process".

    Example:
        ticktrace.flow_start(request.id, "request", scope="process")
        queue.put(request)
    """
    span(_plain_name(name), "flow", key=key)._instant(layout.FLOW_START, _scope_flags(scope), 0.0)


def flow_end(key: int | str, name: str = "flow", scope: str = "job") -> None:
    """End the arrow from the latest `flow_start` with the same key, name and scope.

    Example:
        request = queue.get()
        ticktrace.flow_end(request.id, "request", scope="process")
    """
    span(_plain_name(name), "flow", key=key)._instant(layout.FLOW_END, _scope_flags(scope), 0.0)


def range_start(name: str, category: str = "user", **args: object) -> object:
    """Start a span that may overlap others. Returns the handle for `range_end`.

    Example:
        handle = ticktrace.range_start("upload", path=path)
    """
    return span(_plain_name(name), category, **args)._range()


def range_end(handle: object) -> None:
    """End a range, on any thread. Anything but the handle of an open range is ignored.

    Example:
        handle = ticktrace.range_start("upload")
        future.add_done_callback(lambda _: ticktrace.range_end(handle))
    """
    if isinstance(handle, backend.Span):
        handle.__exit__()


def _plain_name(name: object) -> str:
    return name if type(name) is str else as_name(name)


def _scope_flags(scope: object) -> int:
    flags = layout.SCOPES.get(_plain_name(scope))
    if flags is None:
        warn_once(
            "scope",
            f"flow scope is {_plain_name(scope)!r}, expected job, rank or process; using job",
        )
        return layout.SCOPES["job"]
    return flags
