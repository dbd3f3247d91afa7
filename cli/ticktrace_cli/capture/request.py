"""One capture request, and the ranks' answers to it."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ticktrace._shared import request_file, selectors
from ticktrace_cli.capture.follower import Follower
from ticktrace_cli.capture.options import CaptureOptions, recorded_steps
from ticktrace_schemas import codec
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.status import StreamStatus
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log, LogEntry

# From seeing a rank's step to the request's reaching it. Each is tried if the last was too short.
LEAD_SECONDS = (3.0, 10.0, 30.0)

_UNREADABLE = "unreadable"  # a state that no rank sends: its file could not be shipped
_PROBLEMS = {
    request_file.MISSED: "it had passed the first step when the request came",
    request_file.EXPIRED: "the request has expired (--timeout)",
    request_file.ENDED: "it has ended",
    _UNREADABLE: "its shipper cannot read the profiler's file; see the shipper's log",
}

Answer = dict[str, Any]


class RequestTracker:
    """Asks some processes for a capture, and follows their answers."""

    def __init__(
        self,
        log: Log,
        follower: Follower,
        options: CaptureOptions,
        targets: list[StreamStatus],
        lead_seconds: float,
        request_id: str | None = None,
    ) -> None:
        """If the first step is ours to choose, it is one that all reach after `lead_seconds`."""
        self.id = request_id or uuid.uuid4().hex
        self.targets = targets
        self.recording = options.recording
        if options.step_count:
            first = max(follower.paces[each.stream].step_after(lead_seconds) for each in targets)
            self.recording = replace(
                self.recording, steps=[(first, first + options.step_count - 1)]
            )
        self._log = log
        self._follower = follower
        self._options = options
        self._steps_when_asked = {each.stream: follower.paces[each.stream].step for each in targets}
        self._by_rank: dict[int, list[StreamStatus]] = defaultdict(list)
        for stream in targets:
            self._by_rank[stream.rank].append(stream)

    def describe(self) -> str:
        """Such as "asking rank 0-3 for steps 10-14"."""
        steps = selectors.format_ranges(recorded_steps(self.recording))
        what = f"steps {steps}" if steps else "the next forward passes"
        ranks = selectors.format_ranges([(rank, rank) for rank in self._by_rank])
        return f"asking rank {ranks} for {what}"

    def run(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        """Sends the request, waits for the answers, and calls off whatever is left of it."""
        self._send(lifetime_ms=round(self._options.timeout_seconds * 1000))
        try:
            self._follower.read_until(
                lambda: self._is_over() or is_called_off(), self._options.timeout_seconds
            )
        finally:
            with suppress(RetryLater):
                self._send(lifetime_ms=0)

    @property
    def saved(self) -> list[Answer]:
        """The answers that each tell of a saved recording."""
        answers = self._answers(self.targets)
        return [answer for answer in answers if answer["state"] == request_file.SAVED]

    @property
    def needs_later_steps(self) -> bool:
        """Whether it has come too late for the steps that we chose."""
        if not self._options.step_count:
            return False
        states = [answer["state"] for answer in self._answers(self.targets)]
        return request_file.MISSED in states or (not states and self._steps_began_again)

    def problems(self) -> list[str]:
        """For each reason that ranks have not recorded, a sentence with those ranks."""
        ranks_by_problem: dict[str, selectors.Ranges] = defaultdict(list)
        for rank in self._by_rank:
            problem = self._problem(self._last_answer(rank))
            if problem:
                ranks_by_problem[problem].append((rank, rank))
        return [
            f"rank {selectors.format_ranges(ranks)}: {why}"
            for why, ranks in ranks_by_problem.items()
        ]

    def _problem(self, answer: Answer | None) -> str | None:
        if answer is None and self._steps_began_again:
            return "its step numbers began again before those steps; choose some with --start-step"
        if answer is None:
            return f"it has not finished in {self._options.timeout_seconds:g} s (--timeout)"
        if answer["state"] == request_file.FAILED:
            return str(answer.get("cause"))
        return _PROBLEMS.get(answer["state"])

    @property
    def _steps_began_again(self) -> bool:
        """Whether step numbers have gone back since the request, so its steps may never come."""
        paces = self._follower.paces
        return any(paces[stream].step < step for stream, step in self._steps_when_asked.items())

    def _send(self, lifetime_ms: int) -> None:
        streams = [stream.stream for stream in self.targets]
        settings = json.dumps(self.recording.to_request_values())
        request = CaptureRequest(self.id, self._options.job, streams, lifetime_ms, settings)
        (value,) = codec.encode(Topic.CONTROL, request)
        self._log.append([LogEntry(Topic.CONTROL, 0, value, f"capture/{self.id}".encode())])

    def _is_over(self) -> bool:
        return self.needs_later_steps or all(map(self._last_answer, self._by_rank))

    def _answers(self, streams: list[StreamStatus]) -> list[Answer]:
        every = (answer for stream in streams for answer in self._follower.answers[stream.stream])
        return [answer for answer in every if answer.get("id") == self.id]

    def _last_answer(self, rank: int) -> Answer | None:
        """How the capture has ended on a rank. None until then, and until its files have come."""
        heartbeats = self._follower.streams
        answers = self._answers(self._by_rank[rank])
        files = [heartbeats.get(answer["stream"]) for answer in answers if answer.get("stream")]
        if not all(file and file.has_ended for file in files):
            return None
        if any(file and file.state != "finished" for file in files):
            return {"state": _UNREADABLE}
        for answer in answers:
            if answer["state"] != request_file.SAVED:
                return answer
        # A rank's loaders and launchers never answer.
        answering = [stream for stream in self._by_rank[rank] if self._answers([stream])]
        if all(heartbeats[stream.stream].has_ended for stream in answering or self._by_rank[rank]):
            return {"state": request_file.ENDED}
        return None
