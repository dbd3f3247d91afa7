import time
from contextlib import closing
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.workers import wiring
from ticktrace_loadgen.shape import PHASES, JobShape, PlantedFault
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings, with_settings

_MOST_AT_ONCE = 20_000_000  # events in memory


@with_settings
def loadgen(
    settings: Settings,
    job: Annotated[str, typer.Option(help="The simulated job's name.")] = "loadgen",
    ranks: Annotated[int, typer.Option(help="In the job.", min=1, max=1_000_000)] = 64,
    host_ranks: Annotated[int, typer.Option(help="On each host.", min=1, max=64)] = 8,
    step_seconds: Annotated[float, typer.Option(help="Of a healthy step.", min=0.01, max=3600)] = 1,
    spans: Annotated[
        int, typer.Option(help="In each rank's step, with its phases.", min=len(PHASES) + 1)
    ] = 50,
    flows: Annotated[int, typer.Option(help="In each rank's step.", min=0)] = 0,
    seconds: Annotated[int, typer.Option(help="How long the job runs.", min=1, max=10**7)] = 60,
    fast: Annotated[
        bool, typer.Option("--fast", help="Send a job that has just ended, without waiting.")
    ] = False,
    fault: Annotated[PlantedFault | None, typer.Option(help="What goes wrong.")] = None,
    fault_rank: Annotated[int, typer.Option(help="Where.", min=0)] = 0,
    fault_step: Annotated[int, typer.Option(help="From when on.", min=0)] = 25,
    seed: Annotated[int, typer.Option(help="Of the noise.", min=0)] = 0,
    files: wiring.Files = wiring.RollingFormat.CHROME,
) -> None:
    """Publish a simulated training job, to size a deployment or to try its alerts.

    Without brokers this also runs the pipeline, and returns when everything is stored.
    """
    from ticktrace_cli.workers.group import StopSignals
    from ticktrace_cli.workers.pipeline import Pipeline
    from ticktrace_loadgen import sending
    from ticktrace_loadgen.hosts import SimulatedHosts
    from ticktrace_loadgen.job import SimulatedJob

    if fault_rank >= ranks:
        raise BadInput(f"--fault-rank is {fault_rank}, expected less than --ranks, {ranks}")
    if ranks * (spans + 2 * flows) * max(1 / step_seconds, 1) > _MOST_AT_ONCE:
        raise BadInput(
            f"that is over {_MOST_AT_ONCE:,} events a second or a step; run several jobs"
        )
    shape = JobShape(ranks, step_seconds, spans, flows, fault, fault_rank, fault_step, seed)
    job, signals = notation.job_name(job), StopSignals()
    with (
        log_choice.claimed(settings) as own,
        closing(Pipeline(own, files)) as pipeline,
        closing(own.open_log()) as log,
    ):
        start_ns = time.time_ns() - fast * seconds * 10**9
        hosts = SimulatedHosts(
            SimulatedJob(shape), job, f"loadgen-{time.time_ns():x}", host_ranks, start_ns
        )
        sent = sending.send(log, hosts, seconds, not fast, lambda: signals.have_come)
        pipeline.flush([job], not settings.brokers)
    print(
        f"Sent {hosts.events:,} events of {ranks:,} ranks over {sent.seconds:,.0f} s. A second has"
        f" {hosts.events / sent.seconds:,.0f} of them, in {sent.records / sent.seconds:,.0f}"
        f" records of {sent.bytes / sent.seconds / 1e6:,.2f} MB before compression."
    )
    if sent.behind > 2:
        console.say(
            f"warning: it fell {sent.behind:,.0f} s behind; share the ranks among several jobs"
        )
