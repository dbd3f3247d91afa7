"""Diagnoses a job from the store, and puts the result in the form that every view shows."""

import shlex
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ticktrace import _selectors as selectors
from ticktrace_analysis import history
from ticktrace_analysis.arrays import mean, numbers
from ticktrace_analysis.attempts import Attempt
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import Finding, ms
from ticktrace_analysis.history import History
from ticktrace_analysis.job import Job, trainers
from ticktrace_analysis.rules.inputs import cpu_during, stage_at_fault
from ticktrace_analysis.step_times import StepTimes
from ticktrace_cli import console
from ticktrace_cli.settings import Settings
from ticktrace_schemas.rows import Array
from ticktrace_schemas.status import Status
from ticktrace_store.reader import JobReader, Query

MOST_STEPS = 50_000
_NO_END, _MOST_EXPORTED, _ASKED_RANKS, _LOOK_BACK = 1 << 62, 8, 4, (2, 60, 3600)
_LATELY_NS = 30 * 10**9
_YEAR_2000_NS = 946_684_800 * 10**9  # Before it, an imported file counts from a zero of its own.


@dataclass(frozen=True)
class Report:
    job: Job
    findings: list[Finding]
    flags: list[str]  # with which another command finds the same job

    @property
    def times(self) -> StepTimes:
        return self.job.history.times()

    def selection(self, finding: Finding) -> dict[str, str]:
        """The part of the trace that shows it, by the names of `export`'s flags."""
        attempt = self.job.attempt
        chosen = {"job": attempt.streams[0].job, "attempt": attempt.name}
        if ranks := finding.ranks[:_MOST_EXPORTED] + finding.witnesses:
            chosen["ranks"] = selectors.spell([(rank, rank) for rank in ranks])
        if finding.example:
            chosen["steps"] = selectors.spell([finding.example])
        return chosen

    def export_command(self, finding: Finding) -> str:
        chosen = (f"--{flag}={value}" for flag, value in self.selection(finding).items())
        output = f"{finding.kind}.pftrace"
        return shlex.join(["ticktrace", "export", *self.flags, *chosen, "-o", output])

    def as_json(self) -> dict[str, Any]:
        attempt, times, supply = self.job.attempt, self.times, self.job.history.supply
        queues = supply.queues(supply.ranks, times.steps if len(times) else None)
        by_rank = zip(times.ranks.tolist(), breakdown(self.job), strict=True)
        counts = (~np.isnan(times["step"])).sum(axis=0).tolist()
        return {
            "job": attempt.streams[0].job,
            "attempt": attempt.name,
            "state": attempt.state,
            "ranks": attempt.ranks,
            "steps": len(times),
            "step_range": times.steps[[0, -1]].tolist() if len(times) else None,
            "findings": [self._finding(finding) for finding in self.findings],
            "by_rank": [
                {"rank": rank, "host": self.job.hosts.get(rank), "steps": count, "mean_ms": parts}
                for (rank, parts), count in zip(by_rank, counts, strict=True)
            ],
            "queues": {name: asdict(queue) for name, queue in queues.items()},
            "cpu_busy_percent": {h: round(v) for h, v in cpu_during(self.job, None).items()},
            "input_pipelines": [self._pipeline(rank) for rank in sorted(self.job.history.loaders)],
        }

    def _pipeline(self, rank: int) -> dict[str, Any]:
        loader, queues = self.job.history.loaders[rank], self.job.history.supply.queues([rank])
        return {
            "rank": rank,
            "queues": {name: asdict(queue) for name, queue in queues.items()},
            "stage": stage_at_fault(queues) if "host" in queues else None,
            "mean_get_ms": loader.mean_get_ms,
            "cpu_busy_percent": loader.cpu_busy_percent,
            "operators": [
                {"name": each.name, "workers": each.workers, "queue_usage": round(each.usage, 4)}
                for each in loader.operators()
            ],
            "bottlenecks": loader.bottlenecks(),
        }

    def _finding(self, finding: Finding) -> dict[str, Any]:
        since_ns = finding.since_ns or 0
        names = "kind", "severity", "summary", "ranks", "hosts", "steps", "phase", "holds"
        return {name: getattr(finding, name) for name in (*names, "evidence", "advice")} | {
            "since": console.rfc3339(since_ns) if since_ns >= _YEAR_2000_NS else None,
            "export": self.export_command(finding),
        }


def breakdown(job: Job) -> list[dict[str, float]]:
    """For each rank, the mean ms of a step and of each part that any rank has."""
    times = job.history.times()
    times = times.during(slice(len(times) - len(job.times), None)) if len(job.times) else times
    means = {part: mean(times[part], axis=0) for part in ("step", *times.used)}
    return [{part: ms(ns[at]) for part, ns in means.items()} for at in range(len(times.ranks))]


def of_store(
    settings: Settings,
    reader: JobReader,
    attempt: Attempt,
    steps: selectors.Ranges,
    last: int = MOST_STEPS,
) -> Report:
    """Of `steps`, or without them of the newest, as many as `last` and as fit in memory."""
    current = {stream.stream for stream in trainers(attempt.streams).values()}
    # A rank may have several imported files, each with steps of its own.
    current |= {s.stream for s in attempt.streams if s.imported and s.role == "trainer"}
    streams = [s for s in attempt.streams if s.role != "capture"]
    count = history.steps_that_fit(attempt.ranks, last)
    newest = _newest_step(reader, [s for s in streams if s.stream in current])
    chosen = steps or [(max(newest - count + 1, 0), _NO_END)]
    past = History(count)
    query = Query(streams, chosen, columns=history.COLUMNS, with_stepless=True)
    with console.progress("Reading") as progress:
        for rows, complete_below in reader.scan(query, progress):
            past.add(rows, current)
            past.settle(complete_below)
    if past.repeats_steps:
        console.say("warning: the job's step numbers repeat, and steps of one number are added up")
    silence = {s.stream: time.time() - reader.heard_ns(s) / 1e9 for s in streams}
    lost = {s.stream: (s.dropped, reader.missing(s)) for s in attempt.streams}
    reaches_end = max(last for _, last in chosen) > newest
    job = Job(attempt, past, silence if reaches_end else None, lost, bool(steps) or newest >= count)
    return Report(job, diagnose(job), settings.flags())


def steps_of(reader: JobReader, attempt: Attempt, query: Query, most: int) -> selectors.Ranges:
    """The last steps of the query's time or steps, for `of_store`; none if it has neither."""
    if query == Query([]):
        return []
    streams = list(trainers(attempt.streams).values())
    asked = replace(query, streams=_last_heard(streams), columns=["step"])
    found = [step for rows, _ in reader.scan(asked) for step in _ends(numbers(rows["step"]))]
    if not found:
        console.say("no step has finished in this selection, so these are the newest")
        return []
    first = max(min(found), max(found) - history.steps_that_fit(attempt.ranks, most) + 1)
    # A running job has gone on since the link to it was made.
    is_now = attempt.state == "running" and query.until_ns >= time.time_ns() - _LATELY_NS
    return [
        (
            first,
            _NO_END
            if (is_now and not query.steps) or max(found) >= _newest_step(reader, streams)
            else max(found),
        )
    ]


def _ends(steps: Array) -> list[int]:
    steps = steps[steps >= 0]
    return [int(steps.min()), int(steps.max())] if len(steps) else []


def _last_heard(streams: list[Status]) -> list[Status]:
    return sorted(streams, key=lambda stream: stream.seen_ns)[-_ASKED_RANKS:]


def _newest_step(reader: JobReader, streams: list[Status]) -> int:
    """That has finished. A few ranks' last seconds usually tell."""
    asked = _last_heard(streams)
    heard_ns = min((stream.seen_ns for stream in asked), default=0)
    ever = Query(asked, columns=["step", "unfinished"])
    for since_ns in (*(heard_ns - seconds * 10**9 for seconds in _LOOK_BACK), ever.since_ns):
        rows = reader.read(replace(ever, since_ns=since_ns))
        steps = numbers(rows["step"])
        if (steps >= 0).any():
            is_open = numbers(rows["unfinished"]) & (steps == steps.max())
            return int(steps.max() - is_open.any())
    return -1
