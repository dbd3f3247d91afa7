"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_settings.settings import FLAGS, GENERAL_HELP, KAFKA_HELP, Settings, variable

METRICS_HOST = "127.0.0.1"
METRICS_PORT = 9464
CAPTURES_PER_HOUR = 3
AUTO_CAPTURE_HELP = "Capture a few steps of a straggler or a slowdown, and say what is slow."
CAPTURES_PER_HOUR_HELP = "Most automatic captures of one job in an hour."


def option(flag: str, help: str, **more: Any) -> Any:
    """A flag that can also be given as its `TICKTRACE_*` variable."""
    return typer.Option(f"--{flag}", envvar=variable(flag), help=help, **more)


Drain = Annotated[bool, typer.Option("--drain", help="Commit and exit when caught up.")]
MetricsHost = Annotated[str, option("metrics-host", "The address to listen on.")]
MetricsPort = Annotated[
    int | None,
    option("metrics-port", "Port of /metrics, /healthz and /readyz; 0 is any.", min=0, max=65535),
]
TraceFiles = Annotated[
    RollingFormat, option("files", "Format of the rolling trace files, all gzipped.")
]
RollSeconds = Annotated[
    float, option("roll-seconds", "Longest time that a file stays open.", min=0)
]
Retention = Annotated[
    str | None, option("retention", "Remove what is older, such as 30d. Default: keep it all.")
]
SummaryRetention = Annotated[
    str | None,
    option("summary-retention", "Keep summaries and incidents longer. Default: as --retention."),
]
AutoCapture = Annotated[bool, option("auto-capture", AUTO_CAPTURE_HELP)]
CapturesPerHour = Annotated[int, option("captures-per-hour", CAPTURES_PER_HOUR_HELP, min=0)]
GraceSeconds = Annotated[
    float, option("grace-seconds", "Wait this long for a better start.", min=0)
]
WindowSeconds = Annotated[float, option("window-seconds", "Keep a flow's half this long.", min=0)]
MaxHalves = Annotated[int, option("max-halves", "Most halves held for each partition.", min=1)]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, its `Settings`, by the flags that give them."""

    @functools.wraps(command)
    def resolved(texts: dict[str, str | None], /, **arguments: Any) -> None:
        command(Settings.resolve(**texts), **arguments)

    return with_setting_flags(resolved)


def with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """As `with_settings`, but the first parameter gets the flags' texts, by field, unchecked."""
    signature = inspect.signature(command)
    _, *parameters = signature.parameters.values()
    for panel, helps in (("Settings", GENERAL_HELP), ("Kafka", KAFKA_HELP)):
        for field, help in helps.items():
            annotation = Annotated[str | None, option(FLAGS[field], help, rich_help_panel=panel)]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(field, kind, default=None, annotation=annotation))

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        texts = {field: arguments.pop(field) for field in FLAGS}
        command(texts, **arguments)

    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
