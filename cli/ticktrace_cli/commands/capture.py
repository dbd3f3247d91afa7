"""`ticktrace capture`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_settings.settings import Settings


def _flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", help=help, rich_help_panel="What to record")


@with_settings
def capture(
    settings: Settings,
    job: Annotated[str, option("job", "The running job.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A name as for export.")] = Path(
        "capture.pftrace"
    ),
    attempt: Annotated[str | None, typer.Option(help="Default: the latest that runs.")] = None,
    ranks: Annotated[str | None, typer.Option(help="Such as 0-3,8. Default: all.")] = None,
    steps: Annotated[
        str | None,
        typer.Option(help="How many, or which: 100-104,110. Default: 5."),
    ] = None,
    start_step: Annotated[
        int | None, typer.Option(help="Default: the first that every rank can reach.", min=0)
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(help="Such as wait=1,warmup=1,active=2,repeat=3,skip_first=0.")
    ] = None,
    token_range: Annotated[
        str | None, typer.Option(help="Forward passes to record, such as 2-5.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds until the request expires.", min=1, max=86_400)
    ] = 600,
    export_type: Annotated[
        str | None, typer.Option(help="text, db or text,db. Default: by the output's name.")
    ] = None,
    profiler_level: Annotated[
        str | None, _flag("profiler-level", "LevelNone, Level0, Level1 or Level2.")
    ] = None,
    activities: Annotated[str | None, _flag("activities", "Some of CPU,NPU,GPU.")] = None,
    record_shapes: Annotated[bool, _flag("record-shapes", "Operators' input shapes.")] = False,
    with_stack: Annotated[bool, _flag("with-stack", "Python's stack.")] = False,
    profile_memory: Annotated[bool, _flag("profile-memory", "Allocations.")] = False,
    mstx: Annotated[bool, _flag("mstx", "The script's mstx marks and ranges.")] = False,
    mstx_domain_include: Annotated[
        str | None, _flag("mstx-domain-include", "Only these domains, with commas.")
    ] = None,
    mstx_domain_exclude: Annotated[
        str | None, _flag("mstx-domain-exclude", "All domains but these.")
    ] = None,
    host_sys: Annotated[
        str | None, _flag("host-sys", "Sample often: some of cpu,mem,disk,network,osrt.")
    ] = None,
    sys_io: Annotated[bool, _flag("sys-io", "Sample disk and network often.")] = False,
    sys_interconnection: Annotated[
        bool, _flag("sys-interconnection", "Ascend's PCIe and HCCS counters.")
    ] = False,
    aic_metrics: Annotated[
        str | None, _flag("aic-metrics", "Ascend's AI Core metrics, such as Memory.")
    ] = None,
    l2_cache: Annotated[bool, _flag("l2-cache", "Ascend's L2 cache counters.")] = False,
) -> None:
    """Ask a running job for its operators and kernels, and write them as one trace.

    All the chosen ranks record the same steps. The job is slower only during those.
    """
    from ticktrace_cli.capture import options, session

    setting_flags = {
        "schedule": schedule,
        "token_range": token_range,
        "export_type": export_type,
        "profiler_level": profiler_level,
        "activities": activities,
        "record_shapes": record_shapes,
        "with_stack": with_stack,
        "profile_memory": profile_memory,
        "mstx": mstx,
        "mstx_domain_include": mstx_domain_include,
        "mstx_domain_exclude": mstx_domain_exclude,
        "host_sys": host_sys,
        "sys_io": sys_io,
        "sys_interconnection": sys_interconnection,
        "aic_metrics": aic_metrics,
        "l2_cache": l2_cache,
    }
    parsed = options.parse(
        job=job,
        attempt=attempt,
        ranks=ranks,
        steps=steps,
        start_step=start_step,
        timeout_seconds=timeout,
        output=output,
        setting_flags=setting_flags,
    )
    session.take(settings, parsed)
