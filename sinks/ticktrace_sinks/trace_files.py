"""Writes the rolling trace files on a thread of its own, from what the trace sink has stored."""

import io
import logging
import threading
import time
from collections import deque
from contextlib import suppress

import pyarrow as pa

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_store import heartbeats, layout, trace_orders
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import DataFile, JobFolder
from ticktrace_store.snapshot import Snapshot
from ticktrace_store.table import SCHEMA
from ticktrace_store.trace_orders import TraceOrder
from ticktrace_store.traces import WRITERS
from ticktrace_store.traces.trace import Trace

_ABANDONED_SECONDS = 600  # An order of that age has failed, or its sink has ended.
_SEARCH_INTERVAL_SECONDS = 60
_logger = logging.getLogger("ticktrace")


class TraceFileWriter:
    """Takes orders without waiting or failing. The thread runs only while it has some."""

    def __init__(self, files: StoreFiles, suffix: str) -> None:
        self._files = files
        self._suffix = suffix
        self._orders: deque[TraceOrder] = deque()  # The first is being written.
        self._changed = threading.Condition()
        self._tried_at: dict[TraceOrder, float] = {}  # of the abandoned orders
        self._next_search_at = 0.0

    @property
    def waiting(self) -> int:
        """How many trace files it has yet to write."""
        return len(self._orders)

    def order(self, job: str, partition: int, number: int) -> None:
        """Asks for a commit's trace file."""
        order = TraceOrder(JobFolder(layout.job_folder(job)), partition, number, self._suffix)
        with suppress(RetryLater):  # Then only this process knows of it.
            self._files.create(order.path, b"")
        self._queue([order])

    def adopt_abandoned(self, is_last_call: bool = False) -> None:
        """Now and then takes the orders that have waited long. The last call takes them all."""
        now = time.monotonic()
        if not is_last_call and (self._orders or now < self._next_search_at):
            return
        self._next_search_at = now + _SEARCH_INTERVAL_SECONDS
        with suppress(RetryLater):
            orders = trace_orders.list_orders(self._files)
            if orders and not is_last_call:
                cutoff_seconds = self._files.now() - _ABANDONED_SECONDS
                self._tried_at = {
                    order: tried_at
                    for order, tried_at in self._tried_at.items()
                    if tried_at > now - _ABANDONED_SECONDS
                }
                orders = {
                    order: seconds
                    for order, seconds in orders.items()
                    if seconds < cutoff_seconds and order not in self._tried_at
                }
                self._tried_at |= dict.fromkeys(orders, now)
            self._queue(list(orders))

    def wait(self, seconds: float | None) -> None:
        """Waits until it has no orders. After so long it leaves those not begun to a successor."""
        with self._changed:
            self._changed.wait_for(lambda: not self._orders, seconds)
            while len(self._orders) > 1:
                self._orders.pop()

    def _queue(self, orders: list[TraceOrder]) -> None:
        with self._changed:
            is_idle = not self._orders
            self._orders += orders
            if orders and is_idle:
                # The exit waits for it: Python aborts if it ends while a thread is inside Arrow.
                threading.Thread(target=self._work, name="trace files", daemon=False).start()

    def _work(self) -> None:
        while True:
            order = self._orders[0]
            try:
                _fulfil(self._files, order)
            except Exception as error:
                _logger.warning(
                    "traces: %s is not written, and will be tried again: %s",
                    self._files.describe(order.trace_path),
                    error,
                    exc_info=not isinstance(error, RetryLater | BadInput),
                )
            with self._changed:
                self._orders.popleft()
                self._changed.notify_all()
                if not self._orders:
                    return


def _fulfil(files: StoreFiles, order: TraceOrder) -> None:
    if not files.exists(order.trace_path):
        trace = _read_commit(files, order)
        if trace:
            content = io.BytesIO()
            WRITERS[order.suffix](trace, content)
            files.create(order.trace_path, content.getvalue())
    files.remove(order.path)


def _read_commit(files: StoreFiles, order: TraceOrder) -> Trace | None:
    """Returns None if its rows have expired or are damaged."""
    file = DataFile.of_commit(order.partition, order.number)
    snapshot = Snapshot(FileChain(files, order.job, order.partition), [file])
    tables = (snapshot.read(part, SCHEMA.names) for part in snapshot.parts(file))
    row_groups = [rows for rows in tables if rows is not None]
    if not row_groups:
        return None
    rows = pa.concat_tables(row_groups)
    streams = heartbeats.load(files, order.job, partition=order.partition)
    present = set(rows["stream"].unique().to_pylist())
    missing = {key: stream.missing for key, stream in streams.items() if key in present}
    return Trace(rows, streams, missing)
