"""The rolling trace files that are yet to be written. An order outlives the sink that made it."""

import re
from typing import NamedTuple

from ticktrace_store import layout
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder

_FOLDER = "trace-orders"
_NAME = re.compile(r"([^.]+)\.([0-9]+)-([0-9]+)(\.(?:json|pftrace)\.gz)\.order")


class TraceOrder(NamedTuple):
    """Asks for the trace file of one commit."""

    job: JobFolder
    partition: int
    number: int
    suffix: str

    @property
    def path(self) -> str:
        """That of the empty file which stands for the order."""
        return f"{_FOLDER}/{self.job}.{self.partition:04d}-{self.number:08d}{self.suffix}.order"

    @property
    def trace_path(self) -> str:
        """That of the trace file."""
        return layout.trace_file(self.job, self.partition, self.number, self.suffix)


def list_orders(files: StoreFiles) -> dict[TraceOrder, float]:
    """Returns when each order was made, in Unix seconds by the store's clock."""
    orders = {}
    for name, info in files.list_files(_FOLDER).items():
        match = _NAME.fullmatch(name)
        if match:
            job, partition, number, suffix = match.groups()
            order = TraceOrder(JobFolder(job), int(partition), int(number), suffix)
            orders[order] = info.written_seconds
    return orders
