"""The spans of a rank's start-up, so that one which never reaches its first step is seen."""

from __future__ import annotations

import os
import sys

from ticktrace._collector import hooks_off
from ticktrace._shared import layout, process_identity
from ticktrace._shared.warn import report_fault
from ticktrace._stream import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ticktrace._native import Span
    from ticktrace._stream import ProcessStream

CATEGORY = "start-up"
_OWNER_VARIABLE = "_TICKTRACE_RANK_TAKEN"  # A rank's children inherit its variables, and this one.
# These start ranks, and import the framework themselves. With `-m`, the job has no name yet.
_NOT_RANKS = ("torchrun", "accelerate", "deepspeed", "msrun", "-m")


def begin_import(framework: str) -> Callable[[], None] | None:
    """Begin the import of a framework, if a launcher has made this process a rank."""
    try:
        if hooks_off().isdisjoint({"startup", "all"}) and _take_rank() and start_stream():
            return begin(process.make_span(f"import {framework}", CATEGORY, {}))
    except Exception as error:
        report_fault("this rank's start-up is not traced", error)
    return None


def _take_rank() -> bool:
    """Return whether this process is a rank, and not one that starts ranks or that one started."""
    identity = process_identity.identity()
    place = f"{identity['rank']} {identity['world_size']} {os.environ.get('LOCAL_RANK')}"
    program = os.path.basename(next(iter(getattr(sys, "argv", ())), ""))
    is_rank = identity["world_size"] not in (0, 1) and program not in _NOT_RANKS
    if not is_rank or os.environ.get(_OWNER_VARIABLE) == place:
        return False
    os.environ[_OWNER_VARIABLE] = place
    return True


def start_stream() -> ProcessStream | None:
    """Return the stream. A new one is *provisional*: `init` may yet give it another name."""
    stream = process.current()
    if stream and not stream.ring.header[layout.HEAD]:
        stream.ring.header[layout.PROVISIONAL] = 1
    return stream


def is_traced() -> bool:
    """Whether this is one of several ranks, and has not begun a step."""
    stream = process.stream
    return bool(stream and stream.is_starting and stream.identity["world_size"] not in (0, 1))


def begin(stage: Span, is_range: bool = False) -> Callable[..., None]:
    """Open the span of a stage, and return what ends it."""
    streams = [process.stream]

    def end(result: object = None) -> None:
        stream = streams.pop() if streams else None
        if stream and stream.ring.header[layout.PROVISIONAL] > 0:
            stream.ring.header[layout.PROVISIONAL] += 1
        stage.__exit__()

    if is_range:
        stage._range()
    else:
        stage.__enter__()
    return end
