"""The running jobs as `top` shows them, from the log alone."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ticktrace_analysis import blind_spots
from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.live.live_job import MAX_ATTEMPTS, LiveJob
from ticktrace_analysis.live.recent import RecentSteps
from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState, standings
from ticktrace_cli.console import printable
from ticktrace_reports.report_text import NOTHING_SEEN, passes
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.seen import Seen
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import DOCTOR_JOB
from ticktrace_sinks.prometheus import EXPIRY_SECONDS, PrometheusSink
from ticktrace_store.table import to_table
from ticktrace_transport.log import Log

RECENT_STEPS = 20
_STYLES = {"critical": "bold red", "warning": "bold yellow"}
_STALLED_SECONDS = 10


class Monitor:
    """It reads as far back as the Prometheus sink does, and so finds what that finds."""

    def __init__(self, log: Log, job: str | None) -> None:
        self._only, self._seen = job, Seen()
        self._jobs: dict[str, LiveJob] = defaultdict(lambda: LiveJob(to_table))
        self._heard_at: dict[str, float] = {}
        bounds = log.bounds(Topic.TIMELINE)
        self._behind = {n: bound.stop for n, bound in enumerate(bounds) if bound}
        starts = [max(bound.start, bound.stop - PrometheusSink.reads_back) for bound in bounds]
        self._reader = log.read(Topic.TIMELINE, starts)

    def read(self, seconds: float) -> None:
        """For this long, and at the start until it has caught up."""
        until = moved_at = time.monotonic() + seconds
        while self._behind or time.monotonic() < until:
            if time.monotonic() > moved_at + _STALLED_SECONDS:
                raise RetryLater("the log stopped answering")
            for record in self._reader.poll(0.1).records:
                moved_at, heard_at = time.monotonic(), time.time()
                if record.partition in self._behind:
                    heard_at = min(record.time_ms / 1000, heard_at)
                    if record.offset + 1 >= self._behind[record.partition]:
                        del self._behind[record.partition]
                with suppress(BadRecord):
                    if time.time() - heard_at < EXPIRY_SECONDS:
                        self._take(record.decode(Topic.TIMELINE), heard_at)

    def diagnose(self) -> list[tuple[JobModel, list[RenderedFinding]]]:
        now = time.time()
        for name in [name for name, at in self._heard_at.items() if now - at > EXPIRY_SECONDS]:
            del self._heard_at[name], self._jobs[name]
        return [found for name in sorted(self._jobs) for found in self._jobs[name].diagnose(now)]

    @property
    def unwatched(self) -> dict[str, int]:
        """By job, the running attempts that were past the cap at the last look."""
        return {name: job.unwatched for name, job in sorted(self._jobs.items()) if job.unwatched}

    def close(self) -> None:
        self._reader.close()

    def _take(self, batch: object, heard_at: float) -> None:
        if isinstance(batch, Batch) and batch.job != DOCTOR_JOB and self._only in (None, batch.job):
            self._heard_at[batch.job] = heard_at
            self._jobs[batch.job].take(batch, self._seen.admit(batch), heard_at)


def frame(monitor: Monitor, lines: int) -> RenderableType:
    """The ranks of the one attempt that runs, or else a row for each. Findings come first."""
    if not (jobs := monitor.diagnose()):
        return Text("No job has reported in the last 10 minutes.")
    jobs = [pair for pair in jobs if pair[0].attempt.state == "running" or pair[1]] or jobs
    verdict = list(_verdict(jobs, monitor.unwatched))
    parts: list[RenderableType] = [_jobs(jobs), "", *verdict]
    if len(jobs) > lines // 2:  # The table would push the findings off the screen.
        parts = [*verdict, "", _jobs(jobs)]
    if len(jobs) == 1:
        parts += "", _ranks(*jobs[0], max(lines - 8 - 2 * len(verdict), 4))
    return Group(*parts)


def _verdict(
    jobs: list[tuple[JobModel, list[RenderedFinding]]], unwatched: dict[str, int]
) -> Iterator[Text]:
    for name, count in unwatched.items():
        summary = f"{count:,} more running attempts of {name} are not watched"
        yield Text(printable(f"{summary}: the cap is {MAX_ATTEMPTS}."), _STYLES["warning"])

    def of(job: JobModel) -> str:
        return f" of {job.attempt.job}, attempt {job.attempt.name}" if jobs[1:] else ""

    found = [(finding, job) for job, findings in jobs for finding in findings]
    for finding, job in sorted(found, key=lambda pair: pair[0].order[:2]):
        heading = f"{finding.severity.upper()} {finding.kind}", _STYLES[finding.severity]
        when = f" (pass {passes(finding.evidence)})" if passes(finding.evidence) else ""
        yield Text.assemble(heading, printable(f"{of(job)}: {finding.summary}{when}"))
    spots = [(spot, job) for job, findings in jobs for spot in blind_spots.find(job, findings)]
    if not found:
        yield Text(NOTHING_SEEN if spots or unwatched else "No findings.")
    for spot, job in spots:
        yield Text(printable(f"Blind spot{of(job)}: {spot.summary}"), "dim")


def _table(texts: list[str], numbers: list[str], last: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in texts + numbers + last:
        table.add_column(
            name, justify="right" if name in numbers else "left", no_wrap=name not in last
        )
    return table


def _jobs(jobs: list[tuple[JobModel, list[RenderedFinding]]]) -> Table:
    table = _table(["job", "attempt", "state"], ["ranks", "step", "step ms", "findings"], [])
    for job, findings in jobs:
        attempt, places = job.attempt, job.history.last_step.values()
        step = job.history.order.number(max(places)) if places else ""
        pace = (
            f"{np.median(job.trend.step_ns[-RECENT_STEPS:]) / 1e6:,.1f}" if len(job.trend) else ""
        )
        cells = attempt.job, attempt.name, attempt.state, attempt.ranks, step, pace
        table.add_row(*(Text(printable(str(cell))) for cell in (*cells, len(findings))))
    return table


def _ranks(job: JobModel, findings: list[RenderedFinding], most: int) -> Table:
    """Over the last steps. The ranks that findings name come first, and then the latest."""
    times = job.times.during(slice(-RECENT_STEPS, None))
    parts = job.times.used if len(times) else []
    columns = {part: mean(times[part], axis=0) / 1e6 for part in parts}
    late = RecentSteps(job, times).lateness() if parts else {}
    places = {rank: at for at, rank in enumerate(late)}
    own = [finding for finding in findings if not finding.attempt]
    named = {rank: finding.severity for finding in own[::-1] for rank in finding.ranks}

    def cells(standing: RankState) -> Iterator[str]:
        yield from (str(standing.rank), standing.stream.host, str(standing.step_number))
        at = places.get(standing.rank)
        yield "" if at is None else f"{late[standing.rank]:.0%}"
        yield from ("" if at is None else f"{ms[at]:,.1f}" for ms in columns.values())
        yield _now(standing)

    table = _table(["rank", "host"], ["step", "late", *parts], ["now"])
    ranks = list(standings(job).values())
    ranks.sort(key=lambda s: (s.rank not in named, -round(late.get(s.rank, 0), 1)))
    for standing in ranks[:most]:
        style = _STYLES.get(named.get(standing.rank, ""))
        table.add_row(*(Text(printable(cell)) for cell in cells(standing)), style=style)
    more = f"; and {len(ranks) - most:,} more ranks" * (len(ranks) > most)
    table.caption, table.caption_justify = (
        f"mean ms, of the last {RECENT_STEPS} steps{more}",
        "left",
    )
    return table


def _now(standing: RankState) -> str:
    if standing.stream.ended:
        return standing.stream.state
    if standing.is_silent(0):
        return f"silent for {standing.silence:,.0f} s"
    span, seconds = standing.innermost, standing.idle_ns / 1e9
    return (span.name if span else "") + f" for {seconds:,.0f} s" * (seconds >= 2)
