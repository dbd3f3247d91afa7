"""`ticktrace inject`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import ticktrace
from ticktrace_cli.commands.flags import option
from ticktrace_settings import notation
from ticktrace_settings.settings import KAFKA_HELP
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
    sasl_secret: Annotated[
        str | None, typer.Option(help=f"{_SECRET} password; or token, or AWS's credentials.")
    ] = None,
    sasl_mechanism: Annotated[str | None, typer.Option(help=", ".join(MECHANISMS))] = None,
    sasl_username: Annotated[str | None, typer.Option(help=KAFKA_HELP["sasl_username"])] = None,
    sasl_token_url: Annotated[
        str | None, typer.Option(help="That client's token endpoint.")
    ] = None,
    sasl_scope: Annotated[str | None, typer.Option(help=KAFKA_HELP["sasl_scope"])] = None,
    sasl_extensions: Annotated[str | None, typer.Option(help=KAFKA_HELP["sasl_extensions"])] = None,
    sasl_audience: Annotated[
        str | None,
        typer.Option(help="Send a token of the pod's service account, for this audience."),
    ] = None,
    strimzi_user: Annotated[
        str | None, typer.Option(help="The Secret of a Strimzi KafkaUser, in the pod's namespace.")
    ] = None,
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
    from ticktrace_cli.kubernetes.connection import Connection
    from ticktrace_cli.kubernetes.injection import Injection

    connection = Connection(
        brokers=brokers,
        topic_prefix=topic_prefix,
        security_protocol=security_protocol,
        ca_secret=ca_secret,
        client_secret=client_secret,
        sasl_secret=sasl_secret,
        sasl_mechanism=sasl_mechanism,
        sasl_username=sasl_username,
        sasl_token_url=sasl_token_url,
        sasl_scope=sasl_scope,
        sasl_extensions=sasl_extensions,
        sasl_audience=sasl_audience,
        strimzi_user=strimzi_user,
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


def prepare_pod(
    folder: Annotated[Path, typer.Argument(help="A volume of the pod.")],
    has_remote_ranks: Annotated[
        bool, typer.Option("--remote-ranks", help="Also prepare for ranks that mpirun starts.")
    ] = False,
) -> None:
    """Copy the library into a pod's volume, and make its ring folder. `inject` adds this."""
    from ticktrace_cli.kubernetes import remote_ranks, volume

    volume.prepare(folder)
    if has_remote_ranks:
        remote_ranks.prepare(folder, os.environ)
