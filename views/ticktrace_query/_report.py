"""Diagnoses a job from the store, and puts the result in the form that every view shows."""

import shlex
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ticktrace._shared import selectors
from ticktrace_analysis import blind_spots
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import BlindSpot, RenderedFinding, ms
from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.rules.input_starvation import cpu_during, stage_at_fault
from ticktrace_cli import console
from ticktrace_query import _reading
from ticktrace_settings.settings import Settings
from ticktrace_store.reader import JobReader, Query

_MOST_EXPORTED, _MAX_RANGES_SPELLED = 8, 4
_YEAR_2000_NS = 946_684_800 * 10**9  # Before it, an imported file counts from a zero of its own.


@dataclass(frozen=True)
class Report:
    job: JobModel
    findings: list[RenderedFinding]
    blind_spots: list[BlindSpot]
    flags: list[str]  # with which another command finds the same job

    @property
    def times(self) -> StepTimes:
        return self.job.history.times()

    @property
    def steps_read(self) -> str:
        """Such as "steps 0-10,90-100", or "400 steps in 10 passes"."""
        numbers = self.times.numbers
        if not len(numbers):
            return "no steps"
        if restarts := int((np.diff(numbers) < 0).sum()):
            return f"{len(numbers):,} steps in {restarts + 1:,} passes"
        if (np.diff(numbers) > 1).sum() in range(1, _MAX_RANGES_SPELLED):
            return f"steps {selectors.spell([(n, n) for n in numbers.tolist()])}"
        return f"steps {numbers[0]}-{numbers[-1]}"

    def selection(self, finding: RenderedFinding) -> dict[str, str]:
        """The part of the trace that shows it, by the names of `export`'s flags."""
        attempt = self.job.attempt
        chosen = {"job": attempt.job, "attempt": finding.attempt or attempt.name}
        if ranks := finding.ranks[:_MOST_EXPORTED] + finding.witnesses:
            chosen["ranks"] = selectors.spell([(rank, rank) for rank in ranks])
        if finding.example:
            chosen["steps"] = selectors.spell([finding.example])
        for flag, time_ns in zip(("since", "until"), finding.example_ns, strict=True):
            if time_ns is not None and time_ns >= _YEAR_2000_NS:
                chosen[flag] = console.rfc3339(time_ns, "microseconds")
        return chosen

    def export_command(self, finding: RenderedFinding) -> str:
        chosen = (f"--{flag}={value}" for flag, value in self.selection(finding).items())
        output = f"{finding.kind}.pftrace"
        return shlex.join(["ticktrace", "export", *self.flags, *chosen, "-o", output])

    def as_json(self) -> dict[str, Any]:
        attempt, times, supply = self.job.attempt, self.times, self.job.history.supply
        queues = supply.queues(supply.ranks, times.steps if len(times) else None)
        by_rank = zip(times.ranks.tolist(), breakdown(self.job), strict=True)
        counts = (~np.isnan(times["step"])).sum(axis=0).tolist()
        return {
            "job": attempt.job,
            "attempt": attempt.name,
            "state": attempt.state,
            "ranks": attempt.ranks,
            "steps": len(times),
            "step_range": times.numbers[[0, -1]].tolist() if len(times) else None,
            "findings": [self._finding(finding) for finding in self.findings],
            "blind_spots": [asdict(spot) for spot in self.blind_spots],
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

    def _finding(self, finding: RenderedFinding) -> dict[str, Any]:
        since_ns = finding.since_ns or 0
        names = "kind", "severity", "summary", "ranks", "hosts", "steps", "phase", "holds"
        return {name: getattr(finding, name) for name in (*names, "evidence", "advice")} | {
            "since": console.rfc3339(since_ns) if since_ns >= _YEAR_2000_NS else None,
            "export": self.export_command(finding),
        }


def breakdown(job: JobModel) -> list[dict[str, float]]:
    """For each rank, the mean ms of a step and of each part that any rank has."""
    times = job.history.times()
    times = times.during(slice(len(times) - len(job.times), None)) if len(job.times) else times
    means = {part: mean(times[part], axis=0) for part in ("step", *times.used)}
    return [{part: ms(ns[at]) for part, ns in means.items()} for at in range(len(times.ranks))]


def of_store(
    settings: Settings,
    reader: JobReader,
    attempt: Attempt,
    asked: Query | None = None,
    last: int | None = None,
) -> Report:
    """Of the whole attempt, or of the steps or the time that are `asked` for, or of its `last`."""
    job = _reading.read(reader, attempt, asked or Query([]), last)
    findings = diagnose(job)
    return Report(job, findings, blind_spots.find(job, findings), settings.flags())
