"""Writes rows of the store as trace files. `WRITERS` has a writer for each file suffix."""

from collections.abc import Callable
from typing import BinaryIO

from isal.igzip import IGzipFile

from ticktrace_store.traces import chrome, perfetto
from ticktrace_store.traces.trace import Trace

Writer = Callable[[Trace, BinaryIO], None]
_ISAL_LEVEL = 1  # It is five times as fast as zlib's level 3, and its files are smaller.


def _gzipped(write: Writer) -> Writer:
    def write_gzipped(trace: Trace, file: BinaryIO) -> None:
        gzip_file = IGzipFile("", "wb", _ISAL_LEVEL, file, mtime=0)  # type: ignore[no-untyped-call]
        with gzip_file:
            write(trace, gzip_file)  # type: ignore[arg-type]

    return write_gzipped


WRITERS: dict[str, Writer] = {
    ".json": chrome.write,
    ".json.gz": _gzipped(chrome.write),
    ".pftrace": perfetto.write,
    ".pftrace.gz": _gzipped(perfetto.write),
}
