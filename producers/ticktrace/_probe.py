"""Probes: statistics of tensors, to find where values go wrong."""

from __future__ import annotations

import os
import sys
from itertools import count

from ticktrace._shared import layout
from ticktrace._shared.text import as_name
from ticktrace._shared.warn import report_fault, warn_once
from ticktrace._stream import process
from ticktrace._writer import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ticktrace._stream import ProcessStream

_MAX_DEPTH = 8
_MAX_ITEMS = 10_000
_MAX_FRAMES = 32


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
    rank that records this name should have the same value. `checksum` adds a CRC-32 and `stack`
    the call stack. `ranks` and `steps`, such as "0,4-7", limit where the probe is recorded.

    Example:
        ticktrace.probe("weights", model.state_dict(), replicated=True, steps="100-110")
    """
    stream = process.current()
    name = as_name(name)
    try:
        if stream is None or not _is_selected(stream, ranks, steps):
            return
        extra_args: dict[str, object] = {}
        if replicated:
            extra_args["replicated"] = True
        if stack:
            extra_args["stack"] = _caller_stack()
        for path, leaf in _leaves(name, value):
            _record(path, leaf, checksum, extra_args)
    except Exception as error:
        report_fault(f"probe {name!r} is not whole", error)


def _record(name: str, leaf: object, checksum: bool, extra_args: dict[str, object]) -> None:
    from ticktrace._tensors import describe

    try:
        statistics: Any = describe(leaf, checksum)
    except Exception as error:
        report_fault(f"probe {name!r} is not recorded", error)
        return
    span(name, "probe", **statistics, **extra_args)._instant(layout.PROBE, 0, statistics["norm"])


def _leaves(name: str, root: Any) -> Iterator[tuple[str, Any]]:
    """Yield each number and tensor in `root` with its dotted path. Other items are skipped."""
    visits = count(1)

    def walk(path: str, value: Any, ancestor_ids: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if next(visits) > _MAX_ITEMS:
            raise ValueError(f"it has more than {_MAX_ITEMS:,} items")
        is_sequence = isinstance(value, (list, tuple))
        if isinstance(value, (int, float)) or (hasattr(value, "shape") and hasattr(value, "dtype")):
            yield path, value
        elif not (is_sequence or hasattr(value, "items")):
            if not ancestor_ids and value is not None:
                raise TypeError(f"it is a {type(value).__name__}, expected a tensor or a container")
        elif len(ancestor_ids) == _MAX_DEPTH:
            warn_once("deep probe", f"probe {path!r} is left out: it is over {_MAX_DEPTH} deep")
        elif id(value) not in ancestor_ids:  # A container may hold itself.
            children = enumerate(value) if is_sequence else value.items()
            for key, child in children:
                yield from walk(f"{path}.{as_name(key)}", child, (*ancestor_ids, id(value)))

    return walk(name, root, ())


def _is_selected(stream: ProcessStream, ranks: object, steps: object) -> bool:
    """Whether to record on this rank and in this step. The environment gives the defaults."""
    if ranks is None:
        ranks = os.environ.get("TICKTRACE_PROBE_RANKS") or None
    if steps is None:
        steps = os.environ.get("TICKTRACE_PROBE_STEPS") or None
    if ranks is not None and not _selects(ranks, stream.identity["rank"]):
        return False
    return steps is None or _selects(steps, stream.ring.header[layout.STEP])


def _selects(selection: Any, number: Any) -> bool:
    from ticktrace._shared import selectors

    if isinstance(selection, range):
        return number in selection
    try:
        if hasattr(selection, "tolist"):
            selection = selection.tolist()
        return selectors.selects(selectors.from_value(selection), number)
    except ValueError as part:
        expected = "expected numbers and rising ranges such as 0,4-7"
        warn_once("selection", f"a probe's selection has {str(part)!r}, {expected}; taking all")
        return True


def _caller_stack() -> list[str]:
    """Return the call stack, innermost first, from the caller of `probe`."""
    frame: Any = sys._getframe(2)
    frames: list[str] = []
    while frame and len(frames) < _MAX_FRAMES:
        frames.append(f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})")
        frame = frame.f_back
    return frames
