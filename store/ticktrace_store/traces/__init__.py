"""Writes rows of the store as trace files. `WRITERS` has a writer for each file suffix."""

import gzip
from collections.abc import Callable
from typing import BinaryIO

from ticktrace_store.traces import chrome, perfetto
from ticktrace_store.traces.trace import Trace

Writer = Callable[[Trace, BinaryIO], None]


def _gzipped(write: Writer) -> Writer:
    def write_gzipped(trace: Trace, file: BinaryIO) -> None:
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as gzip_file:
            write(trace, gzip_file)  # type: ignore[arg-type]

    return write_gzipped


WRITERS: dict[str, Writer] = {
    ".json": chrome.write,
    ".json.gz": _gzipped(chrome.write),
    ".pftrace": perfetto.write,
    ".pftrace.gz": _gzipped(perfetto.write),
}
