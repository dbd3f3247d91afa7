"""Tells when a trace has grown too large for Perfetto to open in a browser."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

MAX_BYTES = 2 * 10**9  # what Perfetto's manual gives as a browser's typical limit for a page
# What its trace processor takes, as `docs/export.md` has measured it.
_BYTES_PER_EVENT = 250
_BYTES_PER_ARGUMENT_BYTE = 2


class ViewerMemory:
    """Adds up what Perfetto will need for some rows, and says once that it is too much."""

    def __init__(self, on_too_large: Callable[[str], None] | None) -> None:
        self._on_too_large = on_too_large
        self._events = 0
        self._bytes = 0

    def add(self, rows: pa.Table) -> None:
        """Takes more of the trace's rows."""
        if not self._on_too_large:
            return
        argument_bytes = pc.sum(pc.binary_length(rows["args"]), min_count=0).as_py()
        self._events += len(rows)
        self._bytes += len(rows) * _BYTES_PER_EVENT + argument_bytes * _BYTES_PER_ARGUMENT_BYTE
        if self._bytes > MAX_BYTES:
            self._on_too_large(
                f"the trace will be too large for Perfetto to open in a browser, which holds about"
                f" {self._events:,} such events; choose fewer ranks, fewer steps or a shorter time,"
                " or open it with `trace_processor --httpd FILE`"
            )
            self._on_too_large = None
