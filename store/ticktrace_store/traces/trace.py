"""The input of every trace writer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.status import StreamStatus

_DRAWN_KINDS = ["span", "mark", "counter", "probe", "flow"]


@dataclass
class Trace:
    """Rows of the store that are to be one trace file, with what is known of their streams."""

    rows: pa.Table
    streams: Mapping[str, StreamStatus]
    # For each stream that the trace is about, with rows or without: its events lost on the way.
    missing: Mapping[str, int] = field(default_factory=dict)
    progress: Callable[[int, int], None] = lambda done, total: None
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
        tasks = self.rows.select(["stream", "category", "args"]).filter(
            pc.field("category") == "role"
        )
        titles = {}
        for stream, args in zip(
            tasks["stream"].to_pylist(), tasks["args"].to_pylist(), strict=True
        ):
            try:
                arguments = json.loads(args)
                titles[stream] = f"{arguments['role']} {arguments.get('index', '')}".rstrip()
            except (ValueError, TypeError, KeyError, RecursionError):
                continue  # It is a script's own span of that category.
        return titles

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
        drawn = self.rows.select(["stream", "kind"]).filter(pc.field("kind").isin(_DRAWN_KINDS))
        drawn_streams = set(pc.unique(drawn["stream"]).to_pylist())
        return [status for status in lossy if status.stream not in drawn_streams]
