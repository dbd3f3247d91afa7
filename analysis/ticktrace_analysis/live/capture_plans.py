"""Which findings are worth an automatic capture, and on which ranks."""

import hashlib
import json
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.incidents import to_incidents
from ticktrace_analysis.live.live_attempt import LiveDiagnosis
from ticktrace_schemas.incident import Incident, with_known_ids
from ticktrace_schemas.status import StreamStatus

_MAX_STEPS = 3
_RECORDED_SECONDS = 3  # A trainer's memory, and the time to save, grow with what is recorded.
_MAX_STEP_SECONDS = 60
_RECENT_STEPS = 20
_FRESH_SECONDS = 15  # A job is looked at more often than this.


class CapturePlan(NamedTuple):
    """A capture that would say more about an incident."""

    incident: Incident
    targets: list[StreamStatus]  # the culprit and a peer; for a slowdown, any one rank
    step_seconds: float

    @property
    def fault(self) -> str:
        """A digest that stays the same while a finding comes and goes."""
        incident = self.incident
        key = [incident.stream, incident.kind, incident.phase, self.targets[0].rank]
        return hashlib.blake2b(json.dumps(key).encode(), digest_size=8).hexdigest()

    @property
    def step_count(self) -> int:
        """How many steps to record."""
        return min(max(int(_RECORDED_SECONDS / self.step_seconds), 1), _MAX_STEPS)

    @property
    def with_frames(self) -> bool:
        """Whether to record Python's frames, of which a long step has too many."""
        return self.step_seconds <= _RECORDED_SECONDS


class CaptureExchange:
    """Between the thread that diagnoses and the one that captures. No call blocks for long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._plans: dict[str, tuple[float, list[CapturePlan]]] = {}  # by job, after their time
        self._results: list[tuple[Incident, str]] = []

    def offer(self, job: str, plans: list[CapturePlan]) -> None:
        """Replaces a job's plans by those of the latest look at it."""
        with self._lock:
            if plans:
                self._plans[job] = time.monotonic(), plans
            else:
                self._plans.pop(job, None)

    def plans(self) -> list[CapturePlan]:
        """The plans whose findings still hold."""
        oldest = time.monotonic() - _FRESH_SECONDS
        with self._lock:
            self._plans = {job: each for job, each in self._plans.items() if each[0] >= oldest}
            return [plan for _, plans in self._plans.values() for plan in plans]

    def deliver(self, incident: Incident, capture: str) -> None:
        """Hands back what a capture has shown, as `Incident.capture` has it."""
        with self._lock:
            self._results.append((incident, capture))

    def take_results(self) -> list[tuple[Incident, str]]:
        """What has been delivered since the last call."""
        with self._lock:
            results = self._results
            self._results = []
        return results


def known_incidents(diagnosis: LiveDiagnosis, known: Iterable[Incident]) -> list[Incident]:
    """For each finding that holds, its incident with the id and the capture that are known."""
    attempt = diagnosis.job.attempt
    streams = {stream.stream for stream in attempt.processes}
    found = to_incidents(attempt, diagnosis.findings, now_ns=0)
    return with_known_ids(found, (each for each in known if each.stream in streams))


def plan_captures(diagnosis: LiveDiagnosis, known: Iterable[Incident]) -> Iterator[CapturePlan]:
    """A plan for each straggler and slowdown that has had no capture, the worst first."""
    job = diagnosis.job
    kinds = {finding.kind for finding in diagnosis.findings}
    if job.attempt.state != "running" or job.is_ambiguous or kinds & {"hang", "dead"}:
        return
    if not kinds & {"straggler", "slowdown"}:
        return
    step_seconds = float(job.trend.step_ns[-_RECENT_STEPS:].mean()) / 1e9
    if step_seconds > _MAX_STEP_SECONDS:
        return
    trainers = job.attempt.trainers_by_rank()
    incidents = known_incidents(diagnosis, known)
    for finding, incident in zip(diagnosis.findings, incidents, strict=True):
        ranks = _ranks_to_capture(finding)
        is_running = all(rank in trainers and not trainers[rank].has_ended for rank in ranks)
        if ranks and is_running and not incident.capture:
            yield CapturePlan(incident, [trainers[rank] for rank in ranks], step_seconds)


def _ranks_to_capture(finding: RenderedFinding) -> list[int]:
    if finding.kind == "slowdown":
        return finding.witnesses[:1]
    # Where ranks take turns, the one that will be late is not known.
    if finding.kind != "straggler" or finding.evidence.get("pattern") == "rotating":
        return []
    peers = [rank for rank in finding.witnesses if rank not in finding.ranks]
    return [finding.ranks[0], peers[0]] if finding.ranks and peers else []
