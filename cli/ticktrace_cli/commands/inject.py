"""`ticktrace inject`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

import ticktrace
from ticktrace_cli.commands.flags import option
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, variable
from ticktrace_transport.security import MECHANISMS, PROTOCOLS

_SECRET = "A Secret in the pod's namespace, with"
_QUANTITY = r"[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?"


def inject(
    file: Annotated[str, typer.Argument(help="YAML or JSON, or - for standard input.")],
    brokers: Annotated[
        str, typer.Option(help="Kafka, as pods reach it. Default: the chart's own.")
    ] = "ticktrace-kafka.ticktrace.svc:9092",
    image: Annotated[
        str, option("image", "ticktrace's image.")
    ] = f"ticktrace:{ticktrace.__version__}",
    pull_secret: Annotated[
        str | None, typer.Option(help="A Secret in the pod's namespace, to pull it with.")
    ] = None,
    job: Annotated[str | None, typer.Option(help="Default: the workload's name.")] = None,
    container: Annotated[
        list[str] | None, typer.Option(help="A trainer. May be repeated. Default: the first.")
    ] = None,
    pythonpath: Annotated[
        str | None, typer.Option(help="The image's own PYTHONPATH, or '' if it has none.")
    ] = None,
    topic_prefix: Annotated[str | None, typer.Option(help="The chart's kafka.topicPrefix.")] = None,
    security_protocol: Annotated[str | None, typer.Option(help=", ".join(PROTOCOLS))] = None,
    ca_secret: Annotated[str | None, typer.Option(help=f"{_SECRET} ca.crt.")] = None,
    client_secret: Annotated[
        str | None, typer.Option(help=f"{_SECRET} tls.crt and tls.key.")
    ] = None,
    sasl_secret: Annotated[str | None, typer.Option(help=f"{_SECRET} password.")] = None,
    sasl_mechanism: Annotated[str | None, typer.Option(help=", ".join(MECHANISMS))] = None,
    sasl_username: Annotated[str | None, typer.Option(help="The SASL user.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, for the shipper. May be repeated.")
    ] = None,
    cpu: Annotated[str, typer.Option(help="The shipper's request and limit.")] = "500m",
    memory: Annotated[str, typer.Option(help="The shipper's request and limit.")] = "512Mi",
    metrics_port: Annotated[
        int | None, typer.Option(help="A free port for its metrics.", min=1024, max=65535)
    ] = None,
) -> None:
    """Print a Kubernetes manifest with the producer added to its pods."""
    from ticktrace_cli.kubernetes.containers import Sidecar
    from ticktrace_cli.kubernetes.injection import Injection

    if not brokers:
        raise BadInput("--brokers is empty, expected host:port")
    sasl = sasl_secret, sasl_mechanism, sasl_username
    if any(sasl) and not all(sasl):
        raise BadInput("SASL needs --sasl-secret, --sasl-mechanism and --sasl-username")
    _check("--security-protocol", security_protocol, "|".join(PROTOCOLS), " or ".join(PROTOCOLS))
    _check("--sasl-mechanism", sasl_mechanism, "|".join(MECHANISMS), " or ".join(MECHANISMS))
    _check("--cpu", cpu, _QUANTITY, "a quantity such as 500m")
    _check("--memory", memory, _QUANTITY, "a quantity such as 512Mi")

    shipper_flags = {
        "brokers": brokers,
        "topic-prefix": topic_prefix,
        "security-protocol": security_protocol,
        "sasl-mechanism": sasl_mechanism,
        "sasl-username": sasl_username,
    }
    secrets = {"ca": ca_secret, "client": client_secret, "sasl": sasl_secret}
    sidecar = Sidecar(
        image=image,
        variables=_parse_variables(shipper_flags, env or []),
        secrets={use: name for use, name in secrets.items() if name},
        cpu=cpu,
        memory=memory,
        metrics_port=metrics_port,
        pull_secret=pull_secret,
    )
    job = None if job is None else notation.job_name(job)
    manifest = Injection(sidecar, job, container or [], pythonpath).apply_to_file(file)
    sys.stdout.buffer.write(manifest.encode(errors="backslashreplace"))


def prepare_pod(folder: Annotated[Path, typer.Argument(help="A volume of the pod.")]) -> None:
    """Copy the library into a pod's volume, and make its ring folder. `inject` adds this."""
    from ticktrace_cli.kubernetes import volume

    volume.prepare(folder)


def _parse_variables(by_flag: dict[str, str | None], assignments: list[str]) -> dict[str, str]:
    """The shipper's variables. A wrong one is named now, and not in the pod."""
    variables = {variable(flag): value for flag, value in by_flag.items() if value}
    for assignment in assignments:
        _check("--env", assignment, r"[A-Za-z_][A-Za-z0-9_]*=.*", "NAME=VALUE")
        name, _, value = assignment.partition("=")
        variables[name] = value
    Settings.of_variables(variables)
    return variables


def _check(flag: str, value: str | None, pattern: str, expected: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.DOTALL):
        raise BadInput(f"{flag} is {value!r}, expected {expected}")
