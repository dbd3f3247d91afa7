"""What a trace file is written from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.status import Status

DRAWN = ["span", "mark", "counter", "probe"]


@dataclass
class Trace:
    rows: pa.Table
    streams: Mapping[str, Status]
    # For each stream that the trace is about, with rows or without: its events lost on the way.
    missing: Mapping[str, int] = field(default_factory=dict)
    progress: Callable[[int, int], None] = lambda done, total: None
    given_base_ns: int | None = None

    @property
    def base_ns(self) -> int:
        if self.given_base_ns is not None:
            return self.given_base_ns
        start = self.rows["start_ns"]
        earliest = pc.min_element_wise(start, pc.add(start, self.rows["duration_ns"]))
        marks = (status.seen_ns for status in self.lost_without_rows())
        return min([*marks, *([pc.min(earliest).as_py()] if len(start) else [])], default=0)

    def lost(self, stream: str) -> dict[str, int]:
        status = self.streams.get(stream)
        lost = {"dropped": status.dropped if status else 0, "missing": self.missing.get(stream, 0)}
        return lost if any(lost.values()) else {}

    def lost_without_rows(self) -> list[Status]:
        if not (lost := [self.streams[key] for key in self.missing if self.lost(key)]):
            return []
        drawn = self.rows.select(["stream", "kind"]).filter(pc.field("kind").isin([*DRAWN, "flow"]))
        present = set(pc.unique(drawn["stream"]).to_pylist())
        return [status for status in lost if status.stream not in present]
