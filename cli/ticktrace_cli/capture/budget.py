"""Whether a job may have an automatic capture now. The `control` topic is the only record of it.

So the budget outlasts a worker, and workers share it. Kafka keeps only a request's last record,
which calls it off, so its id says when the capture began: auto/FAULT/UNIX_MS/TRY.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from ticktrace._shared.automatic_captures import ID_PREFIX
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.topics import Topic
from ticktrace_transport import tail
from ticktrace_transport.log import Log

_HOUR_MS = 3_600_000
_MIN_REST_MS = 60_000
_REST_FACTOR = 20  # A job rests for so many times as long as its last automatic capture took.
_LOOKBACK_RECORDS = 100_000
_AUTOMATIC_ID = re.compile(rf"{ID_PREFIX}(\w+)/(\d{{1,15}})/\d+")


class AutomaticCapture(NamedTuple):
    """One capture, which may take several requests."""

    fault: str
    began_ms: int

    def request_id(self, attempt: int) -> str:
        """The id of one of its requests."""
        return f"{ID_PREFIX}{self.fault}/{self.began_ms}/{attempt}"


class _Request(NamedTuple):
    capture: AutomaticCapture | None  # None: a person has asked for it
    end_ms: int  # when it was called off, or else when it expires


class CaptureBudget:
    """The recent capture requests of every job. Times are Unix ms."""

    def __init__(self, log: Log, per_hour: int) -> None:
        self._log = log
        self._per_hour = per_hour
        self._offset: int | None = None
        self._requests: dict[str, dict[str, _Request]] = defaultdict(dict)  # by job and id

    def catch_up(self, now_ms: int) -> None:
        """Reads the requests that are new. Raises RetryLater if the log is away."""
        bound = self._log.bounds(Topic.CONTROL)[0]
        if self._offset is None or self._offset > bound.stop:  # The log may have been replaced.
            self._offset = bound.stop - _LOOKBACK_RECORDS
        start = max(self._offset, bound.start)
        for record, message in tail.read_to_end(self._log, Topic.CONTROL, [start]):
            if isinstance(message, CaptureRequest):
                match = _AUTOMATIC_ID.fullmatch(message.id)
                capture = AutomaticCapture(match[1], int(match[2])) if match else None
                end_ms = record.time_ms + message.lifetime_ms
                self._requests[message.job][message.id] = _Request(capture, end_ms)
        self._offset = bound.stop
        for job, requests in list(self._requests.items()):
            if all(_counts_until_ms(each) < now_ms for each in requests.values()):
                del self._requests[job]

    def allows(self, job: str, fault: str, now_ms: int) -> bool:
        """Whether the job has rested, has budget left, and has not had this fault captured."""
        requests = self._requests.get(job, {}).values()
        if any(_rests_until_ms(each) > now_ms for each in requests):
            return False
        captures = {each.capture for each in requests if each.capture}
        faults = [each.fault for each in captures if each.began_ms > now_ms - _HOUR_MS]
        return len(faults) < self._per_hour and fault not in faults

    def must_yield(self, job: str, own: AutomaticCapture, now_ms: int) -> bool:
        """Whether a person has asked for a capture meanwhile, or another worker did before."""
        requests = self._requests.get(job, {}).values()
        pending = (each.capture for each in requests if each.end_ms > now_ms)
        return any(not each or (each.began_ms, each) < (own.began_ms, own) for each in pending)


def _rests_until_ms(request: _Request) -> int:
    """A person's capture slows ranks too, and a finding that comes of it has to pass first."""
    took_ms = request.end_ms - request.capture.began_ms if request.capture else 0
    return request.end_ms + max(_REST_FACTOR * took_ms, _MIN_REST_MS)


def _counts_until_ms(request: _Request) -> int:
    return max(request.end_ms + _HOUR_MS, _rests_until_ms(request))
