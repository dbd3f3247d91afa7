"""A diagnosed attempt, in the form that every view shows."""

from copy import deepcopy
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ticktrace_analysis import blind_spots
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import ms
from ticktrace_query._context import context_of
from ticktrace_query._finding import example_of, to_public
from ticktrace_schemas.rows import Array


class LatenessMap(NamedTuple):
    """How late each rank was in each step: the report's heat map, as arrays.

    Example:
        >>> heat = job.report().lateness()
        >>> worst_step = heat.steps[heat.shares.max(axis=1).argmax()]
    """

    steps: Array  # their numbers
    ranks: Array
    step_ns: Array  # by step: the median of its ranks' wall times
    shares: Array  # by step and rank: the share of the step that it was behind its peers


class Report:
    """The diagnosis of an attempt or of some of its steps, as `ticktrace report` shows it.

    Attributes:
        findings: What is wrong, worst first.
        blind_spots: What diagnosis could not see.
        examples: For each finding, the part of the trace that shows it, by `export`'s flags.
        step_numbers: The steps that were read, in the order in which they ran.
        skips_first_step: Whether means and findings leave the first out, as it includes start-up.
        events: How many events the attempt has.
        dropped: How many more were dropped on their hosts.
        warnings: Why it may be incomplete.

    Example:
        >>> report = job.report(steps="10-39")
        >>> print(len(report.step_numbers), report.findings)
    """

    def __init__(self, model: JobModel, flags: list[str], warnings: list[str]) -> None:
        rendered = diagnose(model)
        self.examples = [example_of(finding, model.attempt) for finding in rendered]
        self.findings = [
            to_public(finding, example, flags)
            for finding, example in zip(rendered, self.examples, strict=True)
        ]
        self._context = context_of(model)  # A source of evidence that fails here is a blind spot.
        self.blind_spots = blind_spots.find(model, rendered)
        self.step_numbers: Array = model.history.times().numbers
        self.skips_first_step = 0 < len(model.times) < len(self.step_numbers)
        self.events = model.attempt.events
        self.dropped = model.attempt.dropped
        self.warnings = warnings
        self._model = model

    def __str__(self) -> str:
        return f"{self._model.attempt}, {self._model.attempt.state}"

    def to_dict(self) -> dict[str, Any]:
        """All that `ticktrace report --json` prints.

        Example:
            >>> [row["mean_ms"] for row in job.report().to_dict()["by_rank"]]
        """
        model = self._model
        times = model.history.times()
        return {
            "job": model.attempt.job,
            "attempt": model.attempt.name,
            "state": model.attempt.state,
            "ranks": model.attempt.ranks,
            "steps": len(times),
            "step_range": times.numbers[[0, -1]].tolist() if len(times) else None,
            "findings": [asdict(finding) for finding in self.findings],
            "blind_spots": [asdict(spot) for spot in self.blind_spots],
            "by_rank": self._by_rank(),
            **deepcopy(self._context),
        }

    def lateness(self) -> LatenessMap | None:
        """How far each rank was behind its peers in each step but the first; None without steps.

        Example:
            >>> heat = job.report().lateness()
            >>> latest_rank = heat.ranks[heat.shares.mean(axis=0).argmax()]
        """
        times = self._model.times
        if not len(times):
            return None
        shares = self._model.lateness.late_with_gc_ns / times.step_ns[:, None]
        return LatenessMap(times.numbers, times.ranks, times.wall_ns, shares)

    def _by_rank(self) -> list[dict[str, Any]]:
        """For each rank, its number of steps, and its mean step without the first."""
        model = self._model
        every = model.history.times()
        warm = model.times if len(model.times) else every
        counts = (~np.isnan(every["step"])).sum(axis=0).tolist()
        means_ns = {part: mean(warm[part], axis=0) for part in ("step", *warm.used)}
        return [
            {
                "rank": rank,
                "host": model.hosts.get(rank),
                "steps": counts[column],
                "mean_ms": {part: ms(ns[column]) for part, ns in means_ns.items()},
            }
            for column, rank in enumerate(every.ranks.tolist())
        ]
