import statistics
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ticktrace_cli import wiring
from ticktrace_cli.settings import Settings, with_settings

if TYPE_CHECKING:
    from ticktrace_analysis.steps import RankSummary

_JOB, _TIMEOUT_SECONDS = "demo", 60


@with_settings
def demo(
    settings: Settings,
    steps: Annotated[int, typer.Option(help="Steps to train for.", min=1)] = 40,
) -> None:
    """Train a small model in four processes, one of them slow, and show its trace."""
    from ticktrace_cli.launch import launch
    from ticktrace_cli.views import source, step_times, trace_file
    from ticktrace_store.reader import Query
    from ticktrace_store.selection import Patterns

    command = [sys.executable, "-m", "ticktrace_cli.demo_job", str(steps)]
    outcome = launch(settings, command, _JOB, wiring.TraceFiles.CHROME, _TIMEOUT_SECONDS)
    if outcome.code or not outcome.stored:
        raise typer.Exit(outcome.code or 1)
    reader, attempt = source.open_job(settings, _JOB, None)
    print()
    if ranks := step_times.show(reader, attempt, sys.stdout):
        print(f"\n{_explain(ranks)}")
    path = settings.data_dir / "demo.pftrace"
    trace_file.write(path, reader, Query(attempt.streams), Patterns([], []))
    print(f"\nTrace: {path}\n{trace_file.HOW_TO_OPEN}")


def _explain(ranks: list["RankSummary"]) -> str:
    from ticktrace_analysis.steps import PHASES

    late = min(ranks, key=lambda rank: rank.median_ns["collective"])
    usual = {phase: statistics.median(r.median_ns[phase] for r in ranks) for phase in PHASES}
    phase = max(PHASES, key=lambda phase: late.median_ns[phase] - usual[phase])
    return (
        "All ranks have the same step time, because they wait for each other in the all-reduce.\n"
        f"The slow one is the one that waits least: rank {late.rank}, whose {phase} takes"
        f" {late.median_ns[phase] / 1e6:.1f} ms against the usual {usual[phase] / 1e6:.1f} ms."
    )
