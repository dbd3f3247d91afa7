"""Each framework's own profiler, behind the one interface that a capture uses."""

from __future__ import annotations

from typing import Protocol


class FrameworkProfiler(Protocol):
    """A profiler that starts as it is made, and is stopped once."""

    def stop(self, export: bool, is_followed: bool) -> str | None:
        """Stop, and return the path of a Chrome trace if `export` is true and there is one.

        `is_followed` says that another profiler is about to start.
        """
