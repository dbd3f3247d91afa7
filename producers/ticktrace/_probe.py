"""Probes: statistics of tensors, to find where values go wrong."""

from __future__ import annotations

import os
import sys
from itertools import count

from ticktrace._shared import layout
from ticktrace._shared.text import as_name
from ticktrace._shared.warn import fault, warn_once
from ticktrace._stream import process
from ticktrace._writer import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ticktrace._stream import Stream

MOST_DEPTH, MOST_ITEMS, MOST_FRAMES = 8, 10_000, 32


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
    try:
        if stream is None or not _is_selected(stream, ranks, steps):
            return
        extra: dict[str, object] = {"replicated": True} if replicated else {}
        extra |= {"stack": _stack()} if stack else {}
        for path, leaf in _leaves(name, value):
            _record(path, leaf, checksum, extra)
    except Exception as error:
        fault(f"probe {name!r} is not whole", error)


def _record(name: str, leaf: object, checksum: bool, extra: dict[str, object]) -> None:
    from ticktrace._tensors import describe

    try:
        about: Any = describe(leaf, checksum)
    except Exception as error:
        fault(f"probe {name!r} is not recorded", error)
        return
    span(name, "probe", **about, **extra)._instant(layout.PROBE, 0, about["norm"])


def _leaves(name: str, root: Any) -> Iterator[tuple[str, Any]]:
    """What is neither a number, a tensor nor a container of them is passed over."""
    visits = count(1)

    def below(path: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if next(visits) > MOST_ITEMS:
            raise ValueError(f"it has more than {MOST_ITEMS:,} items")
        if isinstance(value, (int, float)) or (hasattr(value, "shape") and hasattr(value, "dtype")):
            yield path, value
        elif not (isinstance(value, (list, tuple)) or hasattr(value, "items")):
            if not above and value is not None:
                raise TypeError(f"it is a {type(value).__name__}, expected a tensor or a container")
        elif len(above) == MOST_DEPTH:
            warn_once("deep probe", f"probe {path!r} is left out: it is over {MOST_DEPTH} deep")
        elif id(value) not in above:
            for key, item in (
                enumerate(value) if isinstance(value, (list, tuple)) else value.items()
            ):
                yield from below(f"{path}.{as_name(key)}", item, (*above, id(value)))

    return below(name, root, ())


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
    from ticktrace._shared import selectors

    if isinstance(wanted, range):
        return number in wanted
    try:
        return selectors.selects(
            selectors.read(wanted.tolist() if hasattr(wanted, "tolist") else wanted), number
        )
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
