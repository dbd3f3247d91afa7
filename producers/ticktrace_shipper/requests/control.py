"""Reads requests from the control topic, on a thread, so that a slow log holds up no ring."""

import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from ticktrace_schemas.errors import BadInput, BadRecord, RetryLater
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.requests.channel import Request
from ticktrace_transport.log import Log, Record

_HISTORY = 10_000  # records: a request lives for minutes, among a few answers to flushes
_PAUSE_SECONDS, _RETRY_SECONDS = 0.3, 5.0


class Control:
    def __init__(self, open_log: Callable[[], Log]) -> None:
        self.arrived: deque[tuple[Request, set[int]]] = deque(maxlen=_HISTORY)  # and for whom
        self.error: Exception | None = None
        self._open_log, self._stop = open_log, threading.Event()
        threading.Thread(target=self._run, name="control", daemon=True).start()

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                with closing(self._open_log()) as log:
                    self._follow(log)
            except (RetryLater, BadInput) as error:
                self.error = error
                self._stop.wait(_RETRY_SECONDS)

    def _follow(self, log: Log) -> None:
        starts = [max(bound.start, bound.stop - _HISTORY) for bound in log.bounds(Topic.CONTROL)]
        with closing(log.read(Topic.CONTROL, starts)) as reader:
            while not self._stop.is_set():
                polled, self.error = reader.poll(0.05), None
                # Only the last word on a request counts: it may have been called off since.
                found = {one[0].id: one for one in map(_request, polled.records) if one}
                self.arrived += found.values()
                self._stop.wait(0 if polled.records or polled.assigned else _PAUSE_SECONDS)


def _request(record: Record) -> tuple[Request, set[int]] | None:
    with suppress(BadRecord, ValueError, RecursionError):
        message = record.decode(Topic.CONTROL)
        if (
            isinstance(message, CaptureRequest)
            and type(given := json.loads(message.settings)) is dict
        ):
            expires_ms = message.lifetime_ms and record.time_ms + message.lifetime_ms
            streams = {int(stream, 16) for stream in message.streams}
            return Request(message.id, expires_ms * 10**6, given), streams
    return None
