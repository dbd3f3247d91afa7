"""Calls a function when a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# By a module's name: what begins its import, and may return what ends that.
_observers: dict[str, Callable[[], Callable[[], None] | None]] = {}
_callbacks: dict[str, list[Callable[[Any], None]]] = {}  # by the name of the awaited module


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback` with a module, now or once the job imports it. It must not raise."""
    module = sys.modules.get(name)
    if module:
        callback(module)
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def observe_import(name: str, begin: Callable[[], Callable[[], None] | None]) -> None:
    """Call `begin` as an awaited module starts to run, and then its result. Neither may raise."""
    _observers[name] = begin


class _NotifyingFinder:
    """Finds an awaited module through the other finders, and wraps its loader."""

    def __init__(self) -> None:
        self._in_progress: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _callbacks or name in self._in_progress:
            return None
        # The search comes back here, directly and through any other tool's finder like this one.
        self._in_progress.add(name)
        try:
            spec = _find_spec(name, path, target)
        finally:
            self._in_progress.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader)
        return spec


def _find_spec(name: str, path: Any, target: Any) -> Any:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
    return None


class _NotifyingLoader:
    """Runs a module and then its callbacks. The module sees only the real loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        end = _observers.pop(name, lambda: None)()
        try:
            self._loader.exec_module(module)
        finally:
            if end:
                end()
        for callback in _callbacks.pop(name, ()):
            callback(module)


_finder = _NotifyingFinder()
