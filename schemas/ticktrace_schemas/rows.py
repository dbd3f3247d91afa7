"""The tables of a batch. Events are stored by column; the rest are packed little-endian rows.

The `.avsc` files say what each column means. A stored layout never changes.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
NO_STEP = -1  # the step of an event outside every training step
MAX_INDEX = (1 << 62) - 1  # of an event in its stream, or of a flow end among the stream's ends
MINDDATA_CATEGORY = "minddata"  # the category of events that are imported from MindData's profiles
STEP_NS_ARGUMENT = (
    "step_ns"  # an argument of an imported update that ends a step: the length of that step
)


class EventKind:
    """The values of an event's `kind` column.

    It is not an enum, because NumPy widens a whole column to compare it with an enum's member.
    """

    SPAN: Final = 1
    MARK: Final = 2
    COUNTER: Final = 3
    PROBE: Final = 4
    FLOW_START: Final = 5
    FLOW_END: Final = 6
    FLOW: Final = 7  # a start and an end that `pair` has joined
    OPEN: Final = 8  # Not an event: a span that was open at its stream's report.


KIND_NAMES = ["", "span", "mark", "counter", "probe", "flow_start", "flow_end", "flow", "open"]


class EventFlag:
    """The bits of an event's `flags` column."""

    UNFINISHED: Final = 1  # The span was still open when its process ended.
    RANGE: Final = 2  # The span need not nest with the others of its thread.
    RANK_SCOPE: Final = 4  # The flow's key holds within one rank, and not in the whole job.
    STREAM_SCOPE: Final = 8  # The flow's key holds within one process.
    RELAY: Final = 16  # The half belongs to an end and a start at the same instant.
    SKEWED: Final = 32  # The flow ends before it starts.
    SHORT_ARGS: Final = 64  # `args` leaves out what a collective's own columns say.


class StreamRole(IntEnum):
    """What a stream records."""

    WORKER = 0  # a process that does not train, such as a data loader's
    TRAINER = 1
    CAPTURE = 2  # the operators of one capture
    HOST = 3  # the samples of a host


class StreamState(IntEnum):
    """Whether a stream's process is running, and otherwise how it has ended."""

    UNREPORTED = 0  # The row only says who the stream is.
    RUNNING = 1
    FINISHED = 2
    FAILED = 3  # It ended with an exception.
    DEAD = 4  # It ended without running its exit handler.


def layout(**names_by_type: str) -> np.dtype[np.void]:
    """Makes a packed little-endian layout. Each keyword is a NumPy type: `u8` has eight bytes."""
    return np.dtype(
        [(name, "<" + code) for code, names in names_by_type.items() for name in names.split()]
    )


# Who a stream is, and its heartbeat.
REPORT = layout(
    u8="id events dropped hidden",
    i8="started_ns seen_ns origin_ns step",
    u4="job attempt host pod rank world_size pid",
    u1="role state imported",
)
# What suggests which streams train together.
HINTS = layout(u4="launch run scheduler_step rendezvous parent_pid failures")
STREAM = np.dtype(REPORT.descr + HINTS.descr)
THREAD = layout(i8="pid tid", i4="process_order order", u4="stream process_name name")
# A straight line from counter ticks to time.
ANCHOR = layout(u8="tick rate_ns rate_ticks", i8="monotonic_ns wall_ns")
# The last columns of an event, which `collectives` describes. Records of version 1 lack them.
_COLLECTIVE = layout(u4="group", i8="seq bytes")
COLLECTIVE_COLUMNS = _COLLECTIVE.names or ()


def _event_layout(**names_by_type: str) -> np.dtype[np.void]:
    return np.dtype(layout(**names_by_type).descr + _COLLECTIVE.descr)


# An event before `convert`, in ticks.
RAW_EVENT = _event_layout(
    u8="index start payload",
    i8="step",
    u4="thread name category args key start_anchor end_anchor",
    u1="kind flags",
)
# An event after `convert`, in Unix nanoseconds.
EVENT = _event_layout(
    u8="index link",
    i8="start_ns duration_ns step",
    f8="value",
    u4="thread peer_thread name category args key",
    u1="kind flags",
)

# For each table, the columns that point into another table of the same batch, and that table.
# Every table comes before those that it points into.
REFERENCES: dict[str, dict[str, str]] = {
    "events": {
        "thread": "threads",
        "peer_thread": "threads",
        "start_anchor": "anchors",
        "end_anchor": "anchors",
        "name": "strings",
        "category": "strings",
        "args": "strings",
        "key": "strings",
        "group": "strings",
    },
    "threads": {"stream": "streams", "process_name": "strings", "name": "strings"},
    "streams": dict.fromkeys(
        ("job", "attempt", "host", "pod", "launch", "run", "scheduler_step", "rendezvous"),
        "strings",
    ),
    "anchors": {},
}


def concat_rows(arrays: list[Array]) -> Array:
    """Concatenates structured arrays by whole rows. `np.concatenate` copies column by column."""
    dtype = arrays[0].dtype
    opaque_row = f"V{dtype.itemsize}"
    return np.concatenate([array.view(opaque_row) for array in arrays]).view(dtype)


def positions_by_key(keys: Array) -> dict[int, Array]:
    """Returns the positions of each distinct key. Both keys and positions are in rising order."""
    if not len(keys):
        return {}
    if (keys == keys[0]).all():
        return {int(keys[0]): np.arange(len(keys))}
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    boundaries = np.flatnonzero(sorted_keys[1:] != sorted_keys[:-1]) + 1
    distinct_keys = sorted_keys[np.r_[0, boundaries]].tolist()
    return dict(zip(distinct_keys, np.split(order, boundaries), strict=True))


def sum_overflows(first: Array, second: Array) -> bool:
    """Returns whether adding two int64 columns wraps around in any row."""
    sums = first + second
    # A sum has wrapped if its sign differs from the signs of both terms.
    has_wrapped = ((sums ^ first) & (sums ^ second)) < 0
    return bool(has_wrapped.any())


def identity_columns(identity: Mapping[str, Any], strings: Callable[[str], int]) -> dict[str, int]:
    """Turns the identity in a ring or a capture file into values for its row of STREAM.

    `strings` gives a text its number in the batch. The identity may lack the hints.
    """
    texts = {name: strings(str(identity.get(name, ""))) for name in REFERENCES["streams"]}
    numbers = {name: identity[name] for name in ("rank", "world_size", "pid")}
    numeric_hints = {name: identity.get(name, 0) for name in ("parent_pid", "failures")}
    return texts | numbers | numeric_hints


def single_row(dtype: np.dtype[np.void], values: dict[str, Any]) -> Array:
    """Makes a table of one row. The columns that are not in `values` are zero."""
    row = tuple(values.get(name, 0) for name in dtype.names or ())
    return np.array([row], dtype)
