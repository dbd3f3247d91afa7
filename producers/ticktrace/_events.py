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
    """Record an instant."""
    span(_name(name), category, **args)._instant(layout.MARK, 0, 0.0)


def counter(name: str, value: SupportsFloat, category: str = "user") -> None:
    """Record a number. `float(value)` is taken, which for a GPU tensor waits for the device."""
    if process.current() is None and process.off:
        return
    try:
        number = float(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise_if_from_handler(error)
        what = f"counter {as_name(name)!r}"
        warn_once(what, f"{what} is not recorded: {as_name(error)}")
        return
    span(_name(name), category)._instant(layout.COUNTER, 0, number)


def flow_start(key: int | str, name: str = "flow", scope: str = "job") -> None:
    """Start an arrow to each `flow_end` with the same key, name and scope.

    The scope says where the key is unique: in the "job", in this "rank", or in this "process".
    """
    span(_name(name), "flow", key=key)._instant(layout.FLOW_START, _scope(scope), 0.0)


def flow_end(key: int | str, name: str = "flow", scope: str = "job") -> None:
    """End the arrow from the latest `flow_start` with the same key, name and scope."""
    span(_name(name), "flow", key=key)._instant(layout.FLOW_END, _scope(scope), 0.0)


def range_start(name: str, category: str = "user", **args: object) -> object:
    """Start a span that may overlap others. Returns the handle for `range_end`."""
    return span(_name(name), category, **args)._range()


def range_end(handle: object) -> None:
    """End a range, on any thread. Anything but the handle of an open range is ignored."""
    if isinstance(handle, backend.Span):
        handle.__exit__()


def _name(name: object) -> str:
    return name if type(name) is str else as_name(name)


def _scope(scope: object) -> int:
    flags = layout.SCOPES.get(_name(scope))
    if flags is None:
        warn_once(
            "scope", f"flow scope is {_name(scope)!r}, expected job, rank or process; using job"
        )
    return flags or 0
