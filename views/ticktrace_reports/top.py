"""The running jobs as `top` shows them."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ticktrace_analysis import blind_spots
from ticktrace_analysis.live.live_attempt import LiveDiagnosis
from ticktrace_analysis.live.live_job import MAX_ATTEMPTS
from ticktrace_analysis.live.recent import RecentSteps
from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_query._monitor import Monitor
from ticktrace_reports.report_lines import NOTHING_SEEN, passes
from ticktrace_reports.text import printable

_RECENT_STEPS = 20
_FRAME_SECONDS = 1.0
_PIPE_WIDTH = 200
_MIN_IDLE_SECONDS_SHOWN = 2
_MAX_WITH_DETAILS = 3  # of the findings, so that the rest stay on the screen
_STYLES = {"critical": "bold red", "warning": "bold yellow"}


def show(monitor: Monitor, once: bool) -> None:
    """Redraws the screen until Ctrl-C. With `once`, or into a pipe, it prints one frame."""
    if not sys.stdout.isatty():
        Console(highlight=False, markup=False, width=_PIPE_WIDTH).print(_frame(monitor, 1 << 20))
        return
    screen = Console(highlight=False, markup=False)
    if once:
        screen.print(_frame(monitor, screen.height))
        return
    with suppress(KeyboardInterrupt), Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            live.update(_frame(monitor, screen.height), refresh=True)
            monitor.read(_FRAME_SECONDS)


def _frame(monitor: Monitor, height: int) -> RenderableType:
    """A row for each attempt, and the findings; and if there is only one attempt, its ranks."""
    every = monitor.diagnose()
    if not every:
        return Text("No job has reported in the last 10 minutes.")
    shown = [each for each in every if each.job.attempt.state == "running" or each.findings]
    shown = shown or every
    verdict = list(_verdict(shown, monitor.unwatched))
    parts: list[RenderableType] = [_attempts_table(shown), "", *verdict]
    if len(shown) > height // 2:  # The table would push the findings off the screen.
        parts = [*verdict, "", _attempts_table(shown)]
    if len(shown) == 1:
        max_ranks = max(height - 8 - 2 * len(verdict), 4)
        parts += ["", _ranks_table(shown[0], max_ranks)]
    return Group(*parts)


def _verdict(diagnoses: list[LiveDiagnosis], unwatched: dict[str, int]) -> Iterator[Text]:
    def whose(job: JobModel) -> str:
        return f" of {job.attempt.job}, attempt {job.attempt.name}" if len(diagnoses) > 1 else ""

    for name, count in unwatched.items():
        line = f"{count:,} more running attempts of {name} are not watched"
        yield Text(printable(f"{line}: the cap is {MAX_ATTEMPTS}."), _STYLES["warning"])

    findings = [(finding, job) for job, of_job, _ in diagnoses for finding in of_job]
    findings.sort(key=lambda pair: pair[0].sort_key[:2])
    for index, (finding, job) in enumerate(findings):
        heading = f"{finding.severity.upper()} {finding.kind}", _STYLES[finding.severity]
        line = f"{whose(job)}: {finding.summary}"
        if passes(finding.evidence):
            line += f" (pass {passes(finding.evidence)})"
        yield Text.assemble(heading, printable(line))
        if finding.details and index < _MAX_WITH_DETAILS:
            yield Text(printable(f"  {' '.join(finding.details)}"), "dim")

    spots = [(spot, job) for job, of_job, _ in diagnoses for spot in blind_spots.find(job, of_job)]
    if not findings:
        yield Text(NOTHING_SEEN if spots or unwatched else "No findings.")
    for spot, job in spots:
        yield Text(printable(f"Blind spot{whose(job)}: {spot.summary}"), "dim")


def _table(texts: list[str], numbers: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in texts:
        table.add_column(name, no_wrap=True)
    for name in numbers:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _add_row(table: Table, cells: list[object], style: str | None = None) -> None:
    table.add_row(*(Text(printable(str(cell))) for cell in cells), style=style)


def _attempts_table(diagnoses: list[LiveDiagnosis]) -> Table:
    table = _table(["job", "attempt", "state"], ["ranks", "step", "step ms", "findings"])
    for job, findings, _ in diagnoses:
        attempt = job.attempt
        last_steps = job.history.last_step.values()
        step = job.history.order.number(max(last_steps)) if last_steps else ""
        step_ms = ""
        if len(job.trend):
            step_ms = f"{np.median(job.trend.wall_ns[-_RECENT_STEPS:]) / 1e6:,.1f}"
        names = [attempt.job, attempt.name, attempt.state]
        _add_row(table, [*names, attempt.ranks, step, step_ms, len(findings)])
    return table


def _ranks_table(diagnosis: LiveDiagnosis, max_ranks: int) -> Table:
    """Each rank over the last steps. Those that findings name come first, and then the latest."""
    job, findings, _ = diagnosis
    times = job.times.during(slice(-_RECENT_STEPS, None))
    parts = job.times.used if len(times) else []
    means_ms = [mean(times[part], axis=0) / 1e6 for part in parts]
    lateness = RecentSteps(job, times).lateness() if parts else {}
    columns = {rank: column for column, rank in enumerate(lateness)}
    severities = {
        rank: finding.severity
        for finding in reversed(findings)  # The worst is last, and so wins.
        if not finding.attempt
        for rank in finding.ranks
    }

    states = list(job.rank_states.values())
    states.sort(key=lambda s: (s.rank not in severities, -round(lateness.get(s.rank, 0), 1)))
    table = _table(["rank", "host"], ["step", "late", *parts])
    table.add_column("now")
    for state in states[:max_ranks]:
        numbers = [""] * (1 + len(parts))
        if state.rank in columns:
            part_times = [f"{ms[columns[state.rank]]:,.1f}" for ms in means_ms]
            numbers = [f"{lateness[state.rank]:.0%}", *part_times]
        cells = [state.rank, state.stream.host, state.step_number, *numbers, _activity(state)]
        _add_row(table, cells, _STYLES.get(severities.get(state.rank, "")))

    table.caption = f"mean ms, of the last {_RECENT_STEPS} steps"
    if len(states) > max_ranks:
        table.caption += f"; and {len(states) - max_ranks:,} more ranks"
    table.caption_justify = "left"
    return table


def _activity(state: RankState) -> str:
    """What a rank is doing now."""
    if state.stream.has_ended:
        return state.stream.state
    if state.is_silent(0):
        return f"silent for {state.silence_seconds:,.0f} s"
    name = state.innermost_span.name if state.innermost_span else ""
    idle_seconds = state.idle_ns / 1e9
    return f"{name} for {idle_seconds:,.0f} s" if idle_seconds >= _MIN_IDLE_SECONDS_SHOWN else name
