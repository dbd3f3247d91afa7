"""Always-on tracing for distributed training.

This module is the whole public API. Its submodules and every ``ticktrace_*`` package are internal.
The library starts no thread, opens no socket and imports nothing outside the standard library.
"""

from ticktrace._events import counter, flow_end, flow_start, mark, range_end, range_start
from ticktrace._stream import flush, init
from ticktrace._training import collective, step, steps
from ticktrace._writer import span

__version__ = "0.1.0"

__all__ = [
    "collective",
    "counter",
    "flow_end",
    "flow_start",
    "flush",
    "init",
    "mark",
    "range_end",
    "range_start",
    "span",
    "step",
    "steps",
]
