"""Wraps a framework's functions so that a fault of ours never reaches the job."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Optional

from ticktrace._collector import hooks_off
from ticktrace._compiler import compiling
from ticktrace._imports import when_imported
from ticktrace._shared.warn import fault, warn_once

NAMES = (
    *("data", "forward", "backward", "optimizer", "loader", "collectives", "ddp"),
    *("checkpoint", "gc", "cuda", "profiler", "mstx"),
)
RAISED = object()

# A `Begin` takes the call's arguments. The `End` that it may give takes its result, or RAISED.
End = Callable[[Any], None]
Begin = Callable[..., Optional[End]]


class _Undo(threading.local):
    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []  # of the wrapped calls that this thread is in


_undo = _Undo()


def if_cut_short(undo: Callable[[], object]) -> None:
    """Has `undo` called if the present hook's own code is cut short by an exception.

    A signal handler can raise one at any line. So ask before making the change, and let `undo`
    work however much of the change, or of its end, is done.
    """
    _undo.calls.append(undo)


class Hook:
    """Its first fault switches it off, with one warning."""

    def __init__(self, framework: str, name: str) -> None:
        self._title = f"the {name} hook does not fit this {framework}, and is off"
        self.off = name in _switched_off()

    def attach(self, module: str, patch: Callable[[Hook, Any], None]) -> None:
        """Calls `patch` with the module, once that is imported."""

        def attempt(imported: Any) -> None:
            try:
                if not self.off:
                    patch(self, imported)
            except Exception as error:
                self.fail(error)

        when_imported(module, attempt)

    def fail(self, error: Exception) -> None:
        fault(self._title, error)
        self.off = True

    def patch(self, owner: Any, name: str, begin: Begin) -> None:
        setattr(owner, name, self.wrap(getattr(owner, name), begin))

    def wrap(self, original: Any, begin: Begin) -> Any:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling() or self.off:
                return original(*args, **kwargs)
            undos = _undo.calls
            outer_count = len(undos)
            is_settled = False  # Nothing that the hook has begun is half done.
            try:
                try:
                    end = begin(*args, **kwargs)
                except Exception as error:
                    self.fail(error)
                    _undo_since(outer_count)
                    end = None
                if end is None:
                    is_settled = True
                    return original(*args, **kwargs)
                result = RAISED
                try:
                    result = original(*args, **kwargs)
                    return result
                finally:
                    try:
                        end(result)
                        is_settled = True
                    except Exception as error:
                        self.fail(error)
            finally:
                if not is_settled:
                    _undo_since(outer_count)
                del undos[outer_count:]

        return wrapper


def _undo_since(outer_count: int) -> None:
    while len(_undo.calls) > outer_count:
        try:
            _undo.calls.pop()()
        except Exception as error:
            fault("a hook could not clean up", error)


def _switched_off() -> set[str]:
    names = hooks_off()
    if unknown := sorted(names - {"all", *NAMES}):
        expected = f"expected all, or some of {', '.join(NAMES)}"
        warn_once("hooks off", f"TICKTRACE_HOOKS_OFF has {unknown[0]!r}, {expected}")
    return set(NAMES) if "all" in names else names
