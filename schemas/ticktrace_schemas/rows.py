"""The tables of a batch. Events are stored by column; the rest are packed little-endian rows.

The `.avsc` files say what each column means. A stored layout never changes.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
NO_STEP = -1
MINDDATA = "minddata"  # the category of what is imported from its profiles
STEP_NS = "step_ns"  # an argument of an imported update that ends a step: the length of that step


class Kind:
    """Not an enum: NumPy widens a whole column to compare it with one."""

    SPAN: Final = 1
    MARK: Final = 2
    COUNTER: Final = 3
    PROBE: Final = 4
    FLOW_START: Final = 5
    FLOW_END: Final = 6
    FLOW: Final = 7
    OPEN: Final = 8  # Not an event: a span that was open at its stream's report.


KIND_NAMES = ["", "span", "mark", "counter", "probe", "flow_start", "flow_end", "flow", "open"]


class Flag:
    UNFINISHED: Final = 1
    RANGE: Final = 2
    RANK_SCOPE: Final = 4
    STREAM_SCOPE: Final = 8
    RELAY: Final = 16
    SKEWED: Final = 32


class Role(IntEnum):
    WORKER = 0
    TRAINER = 1
    CAPTURE = 2
    HOST = 3


class State(IntEnum):
    UNREPORTED = 0  # The row only says who the stream is.
    RUNNING = 1
    FINISHED = 2
    FAILED = 3
    DEAD = 4


def _row(**columns: str) -> np.dtype[np.void]:
    return np.dtype(
        [(name, "<" + code) for code, names in columns.items() for name in names.split()]
    )


REPORT = _row(
    u8="id events dropped hidden",
    i8="started_ns seen_ns origin_ns step",
    u4="job attempt host pod rank world_size pid",
    u1="role state imported",
)
# What suggests which streams train together. In a record it is the extension `hints.v1`.
HINTS = _row(u4="launch run scheduler_step rendezvous parent_pid failures")
STREAM = np.dtype(REPORT.descr + HINTS.descr)
THREAD = _row(i8="pid tid", i4="process_order order", u4="stream process_name name")
ANCHOR = _row(u8="tick rate_ns rate_ticks", i8="monotonic_ns wall_ns")
RAW_EVENT = _row(
    u8="index start payload",
    i8="step",
    u4="thread name category args key start_anchor end_anchor",
    u1="kind flags",
)
EVENT = _row(
    u8="index link",
    i8="start_ns duration_ns step",
    f8="value",
    u4="thread peer_thread name category args key",
    u1="kind flags",
)

# The columns that point into another table of the same batch, each table before its targets.
REFERENCES: dict[str, dict[str, str]] = {
    "events": {
        **dict.fromkeys(("thread", "peer_thread"), "threads"),
        **dict.fromkeys(("start_anchor", "end_anchor"), "anchors"),
        **dict.fromkeys(("name", "category", "args", "key"), "strings"),
    },
    "threads": {"stream": "streams", "process_name": "strings", "name": "strings"},
    "streams": dict.fromkeys(
        ("job", "attempt", "host", "pod", "launch", "run", "scheduler_step", "rendezvous"),
        "strings",
    ),
    "anchors": {},
}


def join(arrays: list[Array]) -> Array:
    """`np.concatenate`, which on rows would copy one column at a time."""
    dtype = arrays[0].dtype
    return np.concatenate([rows.view(f"V{dtype.itemsize}") for rows in arrays]).view(dtype)


def groups(keys: Array) -> dict[int, Array]:
    """The positions of each distinct key, in order."""
    if not len(keys):
        return {}
    if (keys == keys[0]).all():
        return {int(keys[0]): np.arange(len(keys))}
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    return dict(zip(ordered[np.r_[0, starts]].tolist(), np.split(order, starts), strict=True))


def sum_overflows(first: Array, second: Array) -> bool:
    """Whether any of the sums of these int64 columns wraps around."""
    sums = first + second
    return bool(((sums ^ first) & (sums ^ second) < 0).any())


def identity_columns(identity: Mapping[str, Any], strings: Callable[[str], int]) -> dict[str, int]:
    """Who a process is, for its row of STREAM. A ring or a capture file may have no hints."""
    texts = {name: strings(str(identity.get(name, ""))) for name in REFERENCES["streams"]}
    numbers = {name: identity[name] for name in ("rank", "world_size", "pid")}
    return texts | numbers | {name: identity.get(name, 0) for name in ("parent_pid", "failures")}


def one(dtype: np.dtype[np.void], values: dict[str, Any]) -> Array:
    """A table of one row. The columns that are not given are zero."""
    return np.array([tuple(values.get(name, 0) for name in dtype.names or ())], dtype)
