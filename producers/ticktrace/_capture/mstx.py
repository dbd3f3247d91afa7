"""Marks and ranges in MindSpore's manner, recorded only during a capture that has `mstx=True`.

Example:
    with ticktrace.profile(mstx=True):
        range_id = ticktrace.mstx.range_start("attention", domain="model")
        attend()
        ticktrace.mstx.range_end(range_id)
"""

from __future__ import annotations

from itertools import count

from ticktrace import _events
from ticktrace._capture import recording
from ticktrace._compiler import compiling
from ticktrace._stream import process

__all__ = ["mark", "range_end", "range_start"]

_MAX_OPEN_RANGES = 4096

_range_ids = count(1)
_open_ranges: dict[int, object] = {}  # the handles, by id


def mark(message: str, stream: object = None, domain: str = "default") -> None:
    """Record an instant on the host. `stream` is accepted, and has no effect.

    Example:
        ticktrace.mstx.mark("weights loaded", domain="setup")
    """
    if _is_wanted(message, domain):
        _events.mark(message, "mstx", domain=domain)


def range_start(message: str, stream: object = None, domain: str = "default") -> int:
    """Start a range. Returns its id, or 0 if it is not recorded.

    Example:
        range_id = ticktrace.mstx.range_start("attention", domain="model")
    """
    if not _is_wanted(message, domain) or len(_open_ranges) >= _MAX_OPEN_RANGES:
        return 0
    range_id = next(_range_ids)
    _open_ranges[range_id] = _events.range_start(message, "mstx", domain=domain)
    return range_id


def range_end(range_id: int, domain: str = "default") -> None:
    """End a range. Anything but the id of an open one is ignored.

    Example:
        ticktrace.mstx.range_end(range_id)
    """
    if not compiling() and isinstance(range_id, int):
        _events.range_end(_open_ranges.pop(range_id, None))


def _is_wanted(message: object, domain: object) -> bool:
    if compiling():
        return False
    running = recording.running
    if running is None or running.stream is not process.stream:
        return False
    settings = running.settings
    if not (settings.mstx and running.has_open_window):
        return False
    if not all(isinstance(text, str) and text for text in (message, domain)):
        return False
    if settings.mstx_domain_include:
        return domain in settings.mstx_domain_include
    return domain not in settings.mstx_domain_exclude
