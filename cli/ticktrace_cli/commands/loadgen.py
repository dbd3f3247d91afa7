"""`ticktrace loadgen`."""

from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_cli.workers import wiring
from ticktrace_loadgen.shape import MIN_SPANS, JobShape, PlantedFault
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings


@with_settings
def loadgen(
    settings: Settings,
    job: Annotated[str, typer.Option(help="The simulated job's name.")] = "loadgen",
    ranks: Annotated[
        int, typer.Option(help="The job's number of ranks.", min=1, max=1_000_000)
    ] = 64,
    host_ranks: Annotated[int, typer.Option(help="Ranks on each host.", min=1, max=64)] = 8,
    step_seconds: Annotated[
        float, typer.Option(help="A healthy step's length.", min=0.01, max=3600)
    ] = 1,
    spans: Annotated[
        int | None,
        typer.Option(
            help="Send a plain data-parallel job instead, with so many spans in each rank's step.",
            min=MIN_SPANS,
        ),
    ] = None,
    flows: Annotated[
        int | None,
        typer.Option(help="Flows in each rank's step. Default: 1, or 0 with --spans.", min=0),
    ] = None,
    seconds: Annotated[int, typer.Option(help="How long the job runs.", min=1, max=10**7)] = 60,
    fast: Annotated[
        bool, typer.Option("--fast", help="Send a job that has just ended, without waiting.")
    ] = False,
    fault: Annotated[PlantedFault | None, typer.Option(help="What goes wrong.")] = None,
    fault_rank: Annotated[int, typer.Option(help="The rank that has the fault.", min=0)] = 0,
    fault_step: Annotated[
        int, typer.Option(help="The step in which the fault begins.", min=0)
    ] = 25,
    fault_last_step: Annotated[
        int | None, typer.Option(help="The last step that has the fault. Default: it lasts.", min=0)
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the timing's noise.", min=0)] = 0,
    files: flags.TraceFiles = wiring.RollingFormat.CHROME,
) -> None:
    """Publish a simulated training job, to size a deployment or to try its alerts.

    It sends what the hooks send for a job with tensor, pipeline and data parallelism.
    Without brokers this also runs the pipeline, and returns when everything is stored.
    """
    from ticktrace_cli.publishing.load import send_job

    sent = send_job(
        settings,
        JobShape(
            ranks, step_seconds, spans, flows, fault, fault_rank, fault_step, fault_last_step, seed
        ),
        job=notation.job_name(job),
        host_ranks=host_ranks,
        seconds=seconds,
        fast=fast,
        files=files,
    )
    print(
        f"Sent {sent.events:,} events of {ranks:,} ranks over {sent.seconds:,.0f} s. A second has"
        f" {sent.events / sent.seconds:,.0f} of them, in {sent.records / sent.seconds:,.0f}"
        f" records of {sent.bytes / sent.seconds / 1e6:,.2f} MB before compression."
    )
    if sent.max_seconds_behind > 2:
        behind = f"{sent.max_seconds_behind:,.0f} s"
        console.warn([f"it fell {behind} behind; share the ranks among several jobs"])
