"""Hands requests to a process. `ticktrace/_capture/requests.py` reads what this writes."""

import json
import os
import time
from dataclasses import asdict, dataclass

from ticktrace._shared import layout, ring_folder
from ticktrace_shipper.requests.pace import PaceEstimator
from ticktrace_shipper.ring_file import RingFile

_MAX_REQUESTS = 16  # The file lists only the newest.


@dataclass(frozen=True)
class PendingRequest:
    """A capture request, as the request file lists it."""

    id: str
    expires_ns: int  # Unix, compared with this host's wall clock
    settings: dict[str, object]


class RequestChannel:
    """The way to one process: a file beside its ring, and a count in the ring's header."""

    def __init__(self, ring: RingFile) -> None:
        self.ring = ring
        self.rank: int = ring.identity["rank"]
        self.pace = PaceEstimator()
        self._requests: dict[str, PendingRequest] = {}  # by id, oldest first

    def observe_pace(self) -> None:
        """Tells `pace` which step the process has reached."""
        step = max(self.ring.header[layout.STEP], self.ring.last_step())
        self.pace.observe(time.monotonic(), step)

    def post(self, request: PendingRequest) -> None:
        """Adds a request to the file, and tells the process to read that. Raises OSError.

        A request that has expired only cancels an earlier one with its id.
        """
        if request.expires_ns <= time.time_ns() and request.id not in self._requests:
            return
        self._requests[request.id] = request
        if len(self._requests) > _MAX_REQUESTS:
            oldest_id = next(iter(self._requests))
            del self._requests[oldest_id]
        self._write_file()
        self.ring.header[layout.REQUESTS] += 1

    def _write_file(self) -> None:
        from ticktrace._shared.request_file import FORMAT_VERSION  # It loads captures' settings.

        requests = [asdict(request) for request in self._requests.values()]
        unfinished = self.ring.path.with_suffix(".new")
        fd = ring_folder.open_private(str(unfinished.parent), unfinished.name, os.O_TRUNC)
        with open(fd, "w") as file:
            json.dump({"version": FORMAT_VERSION, "requests": requests}, file)
        unfinished.replace(self.ring.path.with_suffix(".requests"))
