"""Always-on tracing for distributed training.

This module and `ticktrace.integrations` are the whole public API. Other submodules and every
``ticktrace_*`` package are internal. The library starts no thread, opens no socket and imports
nothing outside the standard library.
"""

from ticktrace import _compiler
from ticktrace._events import counter, flow_end, flow_start, mark, range_end, range_start
from ticktrace._probe import probe
from ticktrace._stream import flush, init
from ticktrace._training import collective, step, steps
from ticktrace._writer import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ticktrace._capture import mstx, profile, schedule

__version__ = "0.1.0"

__all__ = [
    "collective",
    "counter",
    "flow_end",
    "flow_start",
    "flush",
    "init",
    "mark",
    "mstx",
    "probe",
    "profile",
    "range_end",
    "range_start",
    "schedule",
    "span",
    "step",
    "steps",
]


def __getattr__(name: str) -> object:
    """Most jobs never capture, so they do not load the code for it."""
    if name not in __all__:
        raise AttributeError(f"module 'ticktrace' has no attribute {name!r}")
    from ticktrace import _capture

    return getattr(_capture, name)


_compiler.watch()
