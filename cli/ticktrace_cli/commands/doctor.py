"""`ticktrace doctor`."""

from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import with_settings
from ticktrace_settings.settings import Settings


@with_settings
def doctor(
    settings: Settings,
    timeout: Annotated[float, typer.Option(help="Seconds that each hop may take.", min=0.1)] = 20,
    metrics_url: Annotated[
        list[str] | None,
        typer.Option(help="A Prometheus sink's /metrics, to check too. Repeat it for each shard."),
    ] = None,
) -> None:
    """Send a probe from a ring to the store, and name the hop where it stops, with the fix.

    Run it where the training job runs, with the job's settings.
    """
    from ticktrace_cli.doctor.hops import examine

    for hop in examine(settings, timeout, metrics_url or []):
        console.print_line(f"{'FAILED' if hop.fix else 'ok':6}  {hop.name:10}  {hop.outcome}")
        if hop.fix:
            console.print_line(f"Fix: {hop.fix}")
            raise typer.Exit(1)
    print("The probe went the whole way.")
