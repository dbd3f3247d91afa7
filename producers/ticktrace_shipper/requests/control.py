"""Reads requests from the control topic, on a thread, so that a slow log holds up no ring."""

import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from ticktrace_schemas.errors import BadInput, BadRecord, RetryLater
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.requests.channel import PendingRequest
from ticktrace_transport.log import Log, Record

_LOOKBACK_RECORDS = 10_000  # A request lives for minutes, among a few answers to flushes.
_POLL_SECONDS = 5.0
_RETRY_SECONDS = 5.0


class AddressedRequest(NamedTuple):
    """A request, and the ids of the streams that it is for."""

    request: PendingRequest
    streams: set[int]


class ControlTopicSource:
    """Follows the control topic, from its recent past, until it is closed."""

    def __init__(self, open_log: Callable[[], Log]) -> None:
        self.arrived: deque[AddressedRequest] = deque(maxlen=_LOOKBACK_RECORDS)  # for the caller
        self.error: Exception | None = None  # why the topic cannot be read at present
        self._open_log = open_log
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="control", daemon=True).start()

    def close(self) -> None:
        """Tells the thread to end, and does not wait for it."""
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
        bounds = log.bounds(Topic.CONTROL)
        starts = [max(bound.start, bound.stop - _LOOKBACK_RECORDS) for bound in bounds]
        log.close()  # On Kafka, that frees a client which the consumer does not need.
        with closing(log.read(Topic.CONTROL, starts, is_quiet=True)) as consumer:
            while not self._stop.is_set():
                polled = consumer.poll(_POLL_SECONDS)
                self.error = None
                # Only the last record of a request counts: it may have been cancelled since.
                latest_by_id = {}
                for record in polled.records:
                    addressed = _parse_request(record)
                    if addressed:
                        latest_by_id[addressed.request.id] = addressed
                self.arrived += latest_by_id.values()


def _parse_request(record: Record) -> AddressedRequest | None:
    """Returns the request in a record, or None if it holds something else or is malformed."""
    with suppress(BadRecord, ValueError, RecursionError):
        message = record.decode(Topic.CONTROL)
        if not isinstance(message, CaptureRequest):
            return None
        settings = json.loads(message.settings)
        if not isinstance(settings, dict):
            return None
        is_cancelled = message.lifetime_ms == 0
        expires_ms = 0 if is_cancelled else record.time_ms + message.lifetime_ms
        request = PendingRequest(message.id, expires_ns=expires_ms * 10**6, settings=settings)
        return AddressedRequest(request, {int(stream, 16) for stream in message.streams})
    return None
