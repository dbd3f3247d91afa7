"""Marks and ranges in MindSpore's manner, recorded only during a capture that has `mstx=True`."""

from __future__ import annotations

from itertools import count

from ticktrace import _events
from ticktrace._capture import recording
from ticktrace._compiler import compiling
from ticktrace._stream import process

__all__ = ["mark", "range_end", "range_start"]

_MOST_OPEN = 4096
_ids, _open = count(1), dict[int, object]()


def mark(message: str, stream: object = None, domain: str = "default") -> None:
    """Record an instant on the host. `stream` is accepted, and has no effect."""
    if _is_wanted(message, domain):
        _events.mark(message, "mstx", domain=domain)


def range_start(message: str, stream: object = None, domain: str = "default") -> int:
    """Start a range. Returns its id, or 0 if it is not recorded."""
    if not _is_wanted(message, domain) or len(_open) >= _MOST_OPEN:
        return 0
    range_id = next(_ids)
    _open[range_id] = _events.range_start(message, "mstx", domain=domain)
    return range_id


def range_end(range_id: int, domain: str = "default") -> None:
    """End a range. Anything but the id of an open one is ignored."""
    if not compiling() and isinstance(range_id, int):
        _events.range_end(_open.pop(range_id, None))


def _is_wanted(message: object, domain: object) -> bool:
    if compiling() or not (running := recording.running) or running.stream is not process.stream:
        return False
    settings = running.settings
    if not (settings.mstx and running.is_keeping):
        return False
    if not all(isinstance(text, str) and text for text in (message, domain)):
        return False
    if settings.mstx_domain_include:
        return domain in settings.mstx_domain_include
    return domain not in settings.mstx_domain_exclude
