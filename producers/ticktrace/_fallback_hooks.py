"""What `_native` has for the frameworks' hooks, in pure Python. `_native.pyi` describes it."""

from __future__ import annotations

from _thread import _local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__all__ = [
    "RAISED",
    "FunctionalLaunch",
    "FunctionalWait",
    "GroupMethod",
    "WaitMethod",
    "call_hooked",
    "connect_torch",
    "expire_collectives",
    "plain_groups",
    "take_collective",
    "undo_if_interrupted",
]

RAISED = object()
plain_groups: dict[object, object] = {}  # Only the C extension has a fast path for them.


class _UndoStack(_local):
    """What to undo for the hooked calls that a thread is in, outermost first."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []


_undo_stack = _UndoStack()


def undo_if_interrupted(undo: Callable[[], object]) -> None:
    """Have `undo` called if the present hook's own code is cut short by an exception."""
    _undo_stack.calls.append(undo)


def call_hooked(
    hook: Any, before: Any, original: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    """Call `before`, `original`, and what `before` has returned."""
    undos = _undo_stack.calls
    outer_count = len(undos)  # These belong to the calls around this one.
    try:
        try:
            after = before(*args, **kwargs)
        except BaseException as error:
            hook.recover(error, undos[outer_count:])
            after = None
        if after is None:
            return original(*args, **kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            try:
                after(result)
            except BaseException as error:
                hook.recover(error, undos[outer_count:])
    finally:
        del undos[outer_count:]


class GroupMethod:
    """A process group's method, which is hooked for instances of its own class alone."""

    def __init__(self, original: Any, hooked: Any, name: str, owner: type, index: int) -> None:
        self._owner = owner
        self._original = original
        self._hooked = hooked

    def __get__(self, group: object, owner: type | None = None) -> Any:
        method = self._hooked if type(group) is self._owner else self._original
        return method.__get__(group, owner)


def _always_hooked(original: object, hooked: object, name: str = "") -> object:
    return hooked


WaitMethod = FunctionalLaunch = FunctionalWait = _always_hooked


def connect_torch(*needs: object) -> None:
    """Do nothing, as there is no fast path."""


def take_collective(handle: object, /) -> None:
    """Do nothing, as there is no fast path."""


def expire_collectives() -> None:
    """Do nothing, as there is no fast path."""
