"""Tells when a trace has grown too large for Perfetto to open in a browser."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

MAX_BYTES = 2 * 10**9  # what Perfetto's manual gives as a browser's typical limit for a page
# What its trace processor takes. `docs/export.md` has the method.
_BYTES_PER_EVENT = 200
_BYTES_PER_ARGUMENT_BYTE = {"json": 5.5, "pftrace": 2}


class ViewerMemory:
    """Adds up what Perfetto will need for a trace's rows, and warns once that it is too much."""

    def __init__(self, format: str, warn: Callable[[str], None]) -> None:
        """`format` is one of `JobTrace.FORMATS`."""
        self._bytes_per_argument_byte = _BYTES_PER_ARGUMENT_BYTE[format.removesuffix(".gz")]
        self._warn = warn
        self._events = 0
        self._bytes = 0.0

    def add(self, rows: pa.Table) -> None:
        """Takes more of the trace's rows."""
        if self._bytes > MAX_BYTES:
            return
        argument_bytes = pc.sum(pc.binary_length(rows["args"]), min_count=0).as_py()
        self._events += len(rows)
        self._bytes += len(rows) * _BYTES_PER_EVENT + argument_bytes * self._bytes_per_argument_byte
        if self._bytes > MAX_BYTES:
            fitting = float(f"{self._events * MAX_BYTES / self._bytes:.2g}")
            self._warn(
                "the trace will be too large for Perfetto to open in a browser, whose usual"
                f" {MAX_BYTES / 1e9:g} GB hold about {fitting:,.0f} of its events; choose fewer"
                " ranks, fewer steps or a shorter time, or use Perfetto's `trace_processor --httpd`"
            )
