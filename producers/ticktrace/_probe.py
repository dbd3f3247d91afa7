"""Probes: statistics of tensors, to find where values go wrong."""

from __future__ import annotations

import math
import os
import sys
from itertools import islice

from ticktrace import _layout as layout
from ticktrace._stream import process
from ticktrace._text import as_name
from ticktrace._warn import warn_once
from ticktrace._writer import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ticktrace._stream import Stream

MOST_DEPTH, MOST_LEAVES, MOST_FRAMES = 8, 4096, 32


def probe(
    name: str,
    value: object,
    *,
    checksum: bool = False,
    replicated: bool = False,
    stack: bool = False,
    ranks: object = None,
    steps: object = None,
) -> None:
    """Record the max, min, mean, norm, shape and dtype of a tensor, or of each in a container.

    It reads the values, so for a GPU tensor it waits for the device. `replicated` says that every
    rank that records this name should have the same value.
    """
    stream, name = process.current(), as_name(name)
    if stream is None or not _is_selected(stream, ranks, steps):
        return
    from ticktrace._tensors import describe

    extra: dict[str, object] = {"replicated": True} if replicated else {}
    extra |= {"stack": _stack()} if stack else {}
    try:
        for count, (path, leaf) in enumerate(_leaves(name, value, 0)):
            if count == MOST_LEAVES:
                raise ValueError(
                    f"it has more than {MOST_LEAVES:,} values, and the rest are left out"
                )
            about = describe(leaf, checksum)
            norm = about["norm"] if isinstance(about["norm"], float) else math.nan
            span(path, "probe", **about, **extra)._instant(layout.PROBE, 0, norm)
    # Not every Exception: a watchdog's signal handler may raise while this waits for a device.
    except (TypeError, ValueError, ArithmeticError, RuntimeError, LookupError, AttributeError) as e:
        warn_once(f"probe {name}", f"probe {name!r} is not whole: {as_name(e)}")
    except MemoryError:
        warn_once(f"probe {name}", f"probe {name!r} is not whole: there is no memory for it")


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """What is neither a number, a tensor nor a container of them is passed over."""
    if isinstance(value, (int, float)) or (hasattr(value, "shape") and hasattr(value, "dtype")):
        yield path, value
    elif isinstance(value, (list, tuple)) or hasattr(value, "items"):
        if depth == MOST_DEPTH:
            warn_once(
                "deep probe", f"probe {path!r} is left out: it is over {MOST_DEPTH} levels deep"
            )
            return
        items = enumerate(value) if isinstance(value, (list, tuple)) else value.items()
        # A container that holds itself would branch at every level.
        for key, item in islice(((k, v) for k, v in items if v is not value), MOST_LEAVES + 1):
            yield from _leaves(f"{path}.{as_name(key)}", item, depth + 1)
    elif not depth and value is not None:
        raise TypeError(f"it is a {type(value).__name__}, expected a tensor, number, list or dict")


def _is_selected(stream: Stream, ranks: object, steps: object) -> bool:
    for variable, given, number in (
        ("TICKTRACE_PROBE_RANKS", ranks, stream.identity["rank"]),
        ("TICKTRACE_PROBE_STEPS", steps, stream.ring.header[layout.STEP]),
    ):
        wanted: Any = os.environ.get(variable) or None if given is None else given
        if wanted is not None and not _has(wanted, number):
            return False
    return True


def _has(wanted: Any, number: Any) -> bool:
    from ticktrace import _selectors as selectors

    if isinstance(wanted, range):
        return number in wanted
    try:
        return selectors.selects(selectors.read(wanted), number)
    except ValueError as part:
        expected = "expected numbers and rising ranges such as 0,4-7"
        warn_once("selection", f"a probe's selection has {str(part)!r}, {expected}; taking all")
        return True


def _stack() -> list[str]:
    """Innermost first, from the caller of `probe`."""
    frame: Any = sys._getframe(2)
    frames: list[str] = []
    while frame and len(frames) < MOST_FRAMES:
        frames.append(f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})")
        frame = frame.f_back
    return frames
