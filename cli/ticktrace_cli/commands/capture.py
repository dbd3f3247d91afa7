from pathlib import Path
from typing import Annotated, Any

import typer

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, option, with_settings

_DEFAULT_STEPS = 5
_DETAIL = "What to record"


def _flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", help=help, rich_help_panel=_DETAIL)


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
        typer.Option(help=f"How many, or which: 100-104,110. Default: {_DEFAULT_STEPS}."),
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
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace_cli.capture.taking import Wanted, take

    def refuse(wrong: str, instead: str) -> None:
        raise BadInput(wrong)

    lists = {
        **{"activities": activities, "host_sys": host_sys, "export_type": export_type},
        **{"mstx_domain_include": mstx_domain_include, "mstx_domain_exclude": mstx_domain_exclude},
    }
    given = {
        **{n: [item.strip() for item in v.split(",")] for n, v in lists.items() if v is not None},
        **{"profiler_level": profiler_level, "aic_metrics": aic_metrics, "l2_cache": l2_cache},
        **{"record_shapes": record_shapes, "with_stack": with_stack, "mstx": mstx},
        **{"profile_memory": profile_memory, "token_range": token_range},
        **{"sys_io": sys_io, "sys_interconnection": sys_interconnection},
        "schedule": None if schedule is None else _schedule(schedule),
    }
    detail = CaptureSettings.read(given, refuse, lambda change: console.say(f"warning: {change}"))
    detail.ranks, count = notation.ranges("--ranks", ranks), None
    if steps is not None and steps.strip().isdecimal():
        ((count, _),) = notation.ranges("--steps", steps)
        if not count:
            raise BadInput("--steps is 0, expected a count from 1, or steps such as 0-0")
    elif steps is not None:
        detail.steps = notation.ranges("--steps", steps)
        if start_step is not None:
            raise BadInput("--start-step needs a count in --steps, not a list of steps")
    elif plan := detail.schedule:
        count = plan.skip_first + plan.cycle_steps * (plan.repeat or 1)  # type: ignore[attr-defined]
    elif not token_range or start_step is not None:
        count = _DEFAULT_STEPS
    if count and start_step is not None:
        detail.steps, count = [(start_step, start_step + count - 1)], None
    outputs = _outputs(output, detail.export_type if export_type else [])
    take(settings, Wanted(notation.job_name(job), attempt, detail, count, timeout), outputs)


def _schedule(text: str) -> dict[str, object]:
    pairs = (part.partition("=") for part in text.split(","))
    return {
        name.strip().replace("-", "_"): int(value) if value.strip()[:18].isdecimal() else value
        for name, _, value in pairs
    }


def _outputs(output: Path, kinds: list[str]) -> list[Path]:
    from ticktrace_reports import trace_file

    trace_file.writer_for(output)
    is_database = output.suffix.lower() == ".db"
    stem = output.with_suffix("") if output.suffix.lower() == ".gz" else output
    text = stem.with_suffix(".json") if is_database else output
    paths = {"text": text, "db": output if is_database else stem.with_suffix(".db")}
    return [paths[kind] for kind in kinds] or [output]
