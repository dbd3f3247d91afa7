"""Reads the job with ticktrace's own reader while its files are written, merged and removed."""

import threading
import time

import numpy as np
import pyarrow.compute as pc

from ticktrace_store.files import StoreFiles
from ticktrace_store.reader import JobReader, Query


class Reads:
    """Counts the reads, and those that had an event twice or lacked one."""

    def __init__(self, store: str, job: str, retention_seconds: float) -> None:
        self.count = 0
        self.wrong = 0
        self._files = StoreFiles(store)
        self._job = job
        self._retention_seconds = retention_seconds

    def read_until(self, is_over: threading.Event) -> None:
        """Each reader waits between its listing and its reading, as a notebook's would."""
        while not is_over.is_set():
            reader = JobReader(self._files, self._job, [])
            is_over.wait(3)
            self.count += 1
            self.wrong += not self._is_right(reader)

    def _is_right(self, reader: JobReader) -> bool:
        streams = list(reader.streams.values())
        rows = reader.read(Query(streams, columns=["rank", "name", "step", "start_ns", "index"]))
        expired_before_ns = (time.time() - self._retention_seconds) * 1e9
        finished_steps = rows.filter((pc.field("name") == "step") & (pc.field("index") >= 0))
        for stream in streams:
            own = finished_steps.filter(pc.field("rank") == stream.rank)
            steps = np.asarray(own["step"])
            kept = np.sort(steps[np.asarray(own["start_ns"]) > expired_before_ns])
            if len(np.unique(steps)) < len(steps) or (np.diff(kept) != 1).any():
                return False
        return not (reader.inventory.damaged or any(map(reader.count_missing, streams)))
