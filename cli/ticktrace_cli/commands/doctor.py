from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_settings.settings import Settings, with_settings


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
    from ticktrace_cli.doctor.hops import Doctor, HopFailed

    with Doctor(settings, timeout, metrics_url or []) as probe:
        for name, hop in probe.hops().items():
            try:
                print(console.printable(f"ok      {name:10}  {hop()}"), flush=True)
            except HopFailed as stuck:
                print(console.printable(f"FAILED  {name:10}  {stuck.cause}"))
                print(console.printable(f"Fix: {stuck.fix}"))
                raise typer.Exit(1) from None
    print("The probe went the whole way.")
