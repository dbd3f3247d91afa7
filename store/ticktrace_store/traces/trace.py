"""The input of every trace writer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.status import StreamStatus

DRAWN_KINDS = ["span", "mark", "counter", "probe", "flow"]


class TimeSlot(NamedTuple):
    """All the rows of a long trace that start from `from_ns` on, and before `until_ns`.

    It also has the flows that end then. A flow's `value` is its number in the whole trace.
    """

    rows: pa.Table
    from_ns: int
    until_ns: int


@dataclass
class Trace:
    """Rows of the store that are to be one trace file, with what is known of their streams.

    One that is too long for memory has `slots`, in the order of time. Its `rows` are then only an
    outline, which `long_trace` makes.
    """

    rows: pa.Table
    streams: Mapping[str, StreamStatus]
    # For each stream that the trace is about, with rows or without: its events lost on the way.
    missing: Mapping[str, int] = field(default_factory=dict)
    slots: Iterable[TimeSlot] | None = None
    base_ns_override: int | None = None  # It overrides `base_ns`.

    @property
    def base_ns(self) -> int:
        """The Unix time that a file's times may count from: the earliest in the trace, or 0."""
        if self.base_ns_override is not None:
            return self.base_ns_override
        times_ns = [status.seen_ns for status in self.lossy_streams_without_rows()]
        if len(self.rows):
            starts_ns = self.rows["start_ns"]
            # A skewed flow ends before it starts.
            ends_ns = pc.add(starts_ns, self.rows["duration_ns"])
            times_ns.append(pc.min(pc.min_element_wise(starts_ns, ends_ns)).as_py())
        return min(times_ns, default=0)

    @cached_property
    def role_titles(self) -> dict[str, str]:
        """By stream, a title such as "rollout 1" for each process whose tasks say its role."""
        titles = titles_by_row(self.rows)
        return {self.rows["stream"][row].as_py(): title for row, title in titles.items()}

    def lost_events(self, stream: str) -> dict[str, int]:
        """Counts a stream's `dropped` and `missing` events. It is empty if both are 0."""
        status = self.streams.get(stream)
        lost_events = {
            "dropped": status.dropped if status else 0,
            "missing": self.missing.get(stream, 0),
        }
        return lost_events if any(lost_events.values()) else {}

    def lossy_streams_without_rows(self) -> list[StreamStatus]:
        """Returns the streams that have lost events, and have nothing else to draw."""
        lossy = [self.streams[stream] for stream in self.missing if self.lost_events(stream)]
        if not lossy:
            return []
        drawn = self.rows.select(["stream", "kind"]).filter(pc.field("kind").isin(DRAWN_KINDS))
        drawn_streams = set(pc.unique(drawn["stream"]).to_pylist())
        return [status for status in lossy if status.stream not in drawn_streams]


def titles_by_row(rows: pa.Table) -> dict[int, str]:
    """The positions of the tasks that say their process's role, each with the process's title."""
    is_task = pc.is_in(rows["category"], pa.array(["role"]))
    positions = np.flatnonzero(is_task).tolist()
    titles = {}
    for row, args in zip(positions, rows["args"].filter(is_task).to_pylist(), strict=True):
        try:
            arguments = json.loads(args)
            titles[row] = f"{arguments['role']} {arguments.get('index', '')}".rstrip()
        except (ValueError, TypeError, KeyError, RecursionError):
            continue  # It is a script's own span of that category.
    return titles
