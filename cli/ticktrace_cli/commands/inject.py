"""`ticktrace inject`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import ticktrace
from ticktrace_cli.commands.flags import option
from ticktrace_settings import notation
from ticktrace_transport.security import MECHANISMS, PROTOCOLS

_SECRET = "A Secret in the pod's namespace, with"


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
    from ticktrace_cli.kubernetes import options
    from ticktrace_cli.kubernetes.injection import Injection

    connection = options.Connection(
        brokers=brokers,
        topic_prefix=topic_prefix,
        security_protocol=security_protocol,
        ca_secret=ca_secret,
        client_secret=client_secret,
        sasl_secret=sasl_secret,
        sasl_mechanism=sasl_mechanism,
        sasl_username=sasl_username,
    )
    sidecar = options.parse(
        connection,
        image=image,
        pull_secret=pull_secret,
        assignments=env or [],
        cpu=cpu,
        memory=memory,
        metrics_port=metrics_port,
    )
    job = None if job is None else notation.job_name(job)
    manifest = Injection(sidecar, job, container or [], pythonpath).apply_to_file(file)
    sys.stdout.buffer.write(manifest.encode(errors="backslashreplace"))


def prepare_pod(folder: Annotated[Path, typer.Argument(help="A volume of the pod.")]) -> None:
    """Copy the library into a pod's volume, and make its ring folder. `inject` adds this."""
    from ticktrace_cli.kubernetes import volume

    volume.prepare(folder)
