"""Asks a running job for a capture, waits until it has come through, and writes it."""

import json
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ticktrace._shared import request_file, selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_cli import console
from ticktrace_cli.capture.follower import Follower
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_query import _source
from ticktrace_reports import trace_file
from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.status import Status
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings
from ticktrace_store.reader import Query
from ticktrace_store.selection import Patterns
from ticktrace_transport.flush import send_flush
from ticktrace_transport.log import Entry, Log

_LEAD_SECONDS = (3.0, 10.0, 30.0)  # from seeing a rank's step to the request's reaching it
_SPARE_NS = 10**9
_LOOK_SECONDS, _ROLL_CALL_SECONDS, _FLUSH_SECONDS, _MOST_STEPS = 15.0, 2.5, 10.0, 10_000


@dataclass(frozen=True)
class Wanted:
    job: str
    attempt: str | None
    detail: CaptureSettings
    count: int | None  # of steps, if the first is ours to choose
    timeout: float


def take(settings: Settings, wanted: Wanted, outputs: list[Path]) -> None:
    """Raises RetryLater if a rank has not recorded, having written what the others have."""
    steps = wanted.detail.steps or [(0, (wanted.count or 1) - 1)]
    if max(last for _, last in steps) - min(steps)[0] >= _MOST_STEPS:
        raise BadInput(
            f"a capture covers at most {_MOST_STEPS:,} steps, from its first to its last"
        )
    if wanted.detail.schedule and not _recorded(replace(wanted.detail, steps=steps)):
        raise BadInput("--schedule records none of --steps")
    _source.require_log(settings)
    with (
        log_choice.claimed(settings) as own,
        closing(Pipeline(own, RollingFormat.CHROME)),
        closing(own.open_log()) as log,
        closing(Follower(log, wanted.job)) as follower,
    ):
        targets = _find(follower, wanted, _streams_of(settings, wanted))
        for lead in _LEAD_SECONDS:
            round_ = _Round(log, follower, wanted, targets, lead)
            round_.run()
            if not (wanted.count and round_.was_missed):
                break
        flush = send_flush(log, wanted.job)  # It brings the flows through.
        follower.until(lambda: follower.has_flushed(flush), _FLUSH_SECONDS)
        if round_.saved:
            _write(settings, round_, outputs)
    if problems := round_.problems():
        raise RetryLater("; ".join(problems))


def _find(follower: Follower, wanted: Wanted, known: set[str]) -> list[Status]:
    """`known` has the streams that the store has for the attempt that is named, if any."""
    has_steps = bool(wanted.count or wanted.detail.steps)
    roles = ("trainer",) if has_steps else ("trainer", "worker")

    def running() -> list[Status]:
        found = attempts(s for s in follower.streams.values() if not s.ended)
        if wanted.attempt:
            found = [each for each in found if _is_named(each, wanted.attempt, known)]
        candidates = ([s for s in each.streams if s.role in roles] for each in reversed(found))
        return next(filter(None, candidates), [])

    if not follower.until(running, min(_LOOK_SECONDS, wanted.timeout)):
        raise RetryLater(
            f"no process of job {wanted.job!r} is {'training' if has_steps else 'running'};"
            " see `ticktrace jobs`, and `ticktrace doctor` if it should be"
        )
    follower.until(lambda: False, _ROLL_CALL_SECONDS)  # Every shipper reports once a second.
    found = {stream.rank for stream in running()}
    ranks = wanted.detail.ranks or [(0, max((s.world_size for s in running()), default=1) - 1)]
    beyond = max(found, default=0) + 1
    absent = [(n, n) for n in range(beyond) if n not in found and selectors.selects(ranks, n)]
    absent += [(max(first, beyond), last) for first, last in ranks if last >= beyond]
    if absent and (wanted.detail.ranks or not found):
        there = selectors.spell([(rank, rank) for rank in found]) or "none"
        raise BadInput(f"rank {selectors.spell(absent)} is not running; these are: {there}")
    if absent:
        console.say(f"warning: rank {selectors.spell(absent)} is not running")
    targets = [s for s in running() if selectors.selects(wanted.detail.ranks, s.rank)]
    paces = [follower.paces[stream.stream] for stream in targets]
    if wanted.count and not follower.until(lambda: any(p.is_known for p in paces), wanted.timeout):
        raise RetryLater(f"job {wanted.job!r} has made no step in {wanted.timeout:g} s")
    return targets


def _is_named(attempt: Attempt, name: str, known: set[str]) -> bool:
    """Names count the earlier attempts, which only the store knows of."""
    if known:
        return any(stream.stream in known for stream in attempt.streams)
    return name in (attempt.name, *attempt.aliases)


def _streams_of(settings: Settings, wanted: Wanted) -> set[str]:
    if not wanted.attempt:
        return set()
    try:
        _, attempt = _source.open_job(settings, wanted.job, wanted.attempt)
    except _source.NotFound:
        return set()
    return {stream.stream for stream in attempt.streams}


def _recorded(detail: CaptureSettings) -> selectors.Ranges:
    numbers = {n for first, last in detail.steps for n in range(first, last + 1)}
    chosen = [(n, n) for n in numbers if request_file.action_at(detail, n) >= Action.RECORD]
    return selectors.parse(selectors.spell(chosen)) if chosen else []


class _Round:
    """One request, and its answers."""

    def __init__(
        self, log: Log, follower: Follower, wanted: Wanted, targets: list[Status], lead: float
    ) -> None:
        self.wanted, self.targets, self.detail = wanted, targets, wanted.detail
        self._log, self._follower, self._id = log, follower, uuid.uuid4().hex
        if wanted.count:
            first = max(follower.paces[stream.stream].step_after(lead) for stream in targets)
            self.detail = replace(self.detail, steps=[(first, first + wanted.count - 1)])
        self._asked_in = {s.stream: follower.paces[s.stream].step for s in targets}
        self._ranks: dict[int, list[Status]] = {}
        for stream in targets:
            self._ranks.setdefault(stream.rank, []).append(stream)

    def run(self) -> None:
        steps = selectors.spell(_recorded(self.detail))
        what = f"steps {steps}" if steps else "the next forward passes"
        ranks = selectors.spell([(rank, rank) for rank in self._ranks])
        console.say(f"asking rank {ranks} for {what}")
        self._send(round(self.wanted.timeout * 1000))
        try:
            self._follower.until(self._is_over, self.wanted.timeout)
        finally:
            with suppress(RetryLater):
                self._send(0)

    @property
    def saved(self) -> list[dict[str, Any]]:
        answers = (answer for stream in self.targets for answer in self._answers(stream))
        return [answer for answer in answers if answer["state"] == request_file.SAVED]

    @property
    def was_missed(self) -> bool:
        states = [answer["state"] for stream in self.targets for answer in self._answers(stream)]
        return request_file.MISSED in states or (not states and self._has_begun_again)

    @property
    def _has_begun_again(self) -> bool:
        """Whether step numbers have gone back since the request, so its steps may never come."""
        paces = self._follower.paces
        return any(paces[stream].step < step for stream, step in self._asked_in.items())

    def problems(self) -> list[str]:
        late = f"it has not finished in {self.wanted.timeout:g} s (--timeout)"
        if self._has_begun_again:
            late = "its step numbers began again before those steps; choose some with --start-step"
        found: dict[str, selectors.Ranges] = {}
        for rank in self._ranks:
            if (outcome := self._outcome(rank)) != request_file.DONE:
                found.setdefault(outcome or late, []).append((rank, rank))
        return [f"rank {selectors.spell(ranks)}: {cause}" for cause, ranks in found.items()]

    def _send(self, lifetime_ms: int) -> None:
        streams, given = [s.stream for s in self.targets], json.dumps(self.detail.for_request())
        request = CaptureRequest(self._id, self.wanted.job, streams, lifetime_ms, given)
        (value,) = codec.encode(Topic.CONTROL, request)
        self._log.append([Entry(Topic.CONTROL, 0, value, f"capture/{self._id}".encode())])

    def _is_over(self) -> bool:
        retry = bool(self.wanted.count) and self.was_missed
        return retry or all(self._outcome(rank) for rank in self._ranks)

    def _answers(self, stream: Status) -> list[dict[str, Any]]:
        return [a for a in self._follower.answers[stream.stream] if a.get("id") == self._id]

    def _outcome(self, rank: int) -> str | None:
        """Of the rank's processes, a loader or a launcher never answers."""
        streams = self._follower.streams
        answering = [stream for stream in self._ranks[rank] if self._answers(stream)]
        answers = [answer for stream in answering for answer in self._answers(stream)]
        files = [streams.get(a["stream"]) for a in answers if a.get("stream")]
        if not all(file and file.ended for file in files):
            return None
        if any(file and file.state != "finished" for file in files):
            return "its shipper cannot read the profiler's file; see the shipper's log"
        last = next((a for a in answers if a["state"] != request_file.SAVED), None)
        if last is None:
            gone = all(streams[s.stream].ended for s in answering or self._ranks[rank])
            return "it has ended" if gone else None
        return {
            request_file.MISSED: "it had passed the first step when the request came",
            request_file.EXPIRED: "the request has expired (--timeout)",
            request_file.ENDED: "it has ended",
            request_file.FAILED: str(last.get("cause")),
        }.get(last["state"], request_file.DONE)


def _write(settings: Settings, round_: _Round, outputs: list[Path]) -> None:
    job, one = round_.wanted.job, round_.targets[0]
    reader, stored = _source.open_attempts(settings, job)
    found = (each for each in stored if one.stream in {s.stream for s in each.streams})
    if not (attempt := next(found, None)):
        raise RetryLater(f"the capture is in the log, but not in {settings.store}; set --store")
    ours = {answer["stream"] for answer in round_.saved}
    streams = _source.of_ranks(attempt, [(s.rank, s.rank) for s in round_.targets])
    streams = [s for s in streams if s.role != "capture" or s.stream in ours]
    steps = _recorded(round_.detail)
    since_ns = min(answer["start_ns"] for answer in round_.saved)
    until_ns = max(answer["end_ns"] for answer in round_.saved)
    # Other epochs have steps of the same numbers, and a device finishes these after its host.
    spare_ns = until_ns - since_ns + _SPARE_NS if steps else 0
    query = Query(streams, steps, since_ns - spare_ns, until_ns + spare_ns)
    if ours == {None} and round_.detail.profiler_level != "LevelNone":
        console.say("warning: there are no operators: the job runs neither PyTorch nor MindSpore")
    for path in outputs:
        trace_file.announce(path, attempt, trace_file.write(path, reader, query, Patterns([], [])))
