"""A trainer as requests see it. `ticktrace/_capture/requests.py` reads what this writes."""

import json
import os
import time
from dataclasses import asdict, dataclass

from ticktrace._shared import layout, ring_folder
from ticktrace._shared.request_file import FORMAT_VERSION
from ticktrace_shipper.requests.pace import Pace
from ticktrace_shipper.ring_file import RingFile

_MOST_REQUESTS = 16


@dataclass(frozen=True)
class Request:
    id: str
    expires_ns: int
    settings: dict[str, object]


class Mailbox:
    def __init__(self, ring: RingFile) -> None:
        self.ring, self.pace = ring, Pace()
        self.rank: int = ring.identity["rank"]
        self._requests: dict[str, Request] = {}

    def watch(self) -> None:
        self.pace.see(time.monotonic(), max(self.ring.header[layout.STEP], self.ring.last_step()))

    def post(self, request: Request) -> None:
        """Raises OSError. A request that has expired only calls off an earlier one of its id."""
        if request.expires_ns <= time.time_ns() and request.id not in self._requests:
            return
        self._requests[request.id] = request
        self._requests = dict(list(self._requests.items())[-_MOST_REQUESTS:])
        listed = [asdict(request) for request in self._requests.values()]
        new = self.ring.path.with_suffix(".new")
        with open(ring_folder.create(str(new.parent), new.name, os.O_TRUNC), "w") as file:
            json.dump({"version": FORMAT_VERSION, "requests": listed}, file)
        new.replace(new.with_suffix(".requests"))
        self.ring.header[layout.REQUESTS] += 1
