"""Makes each worker from the settings, and declares the flags that workers share."""

import os
import resource
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer

from ticktrace._shared import ring_folder
from ticktrace_cli.workers.group import Runnable
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.topics import Topic
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, option
from ticktrace_transport.log import Log
from ticktrace_transport.worker import Worker

METRICS_HOST, METRICS_PORT = "127.0.0.1", 9464
GRACE_SECONDS, WINDOW_SECONDS, MAX_HALVES = 5.0, 300.0, 250_000
ROLL_SECONDS, ROLL_BYTES = 300.0, 128_000_000


class RollingFormat(StrEnum):
    CHROME = "chrome"
    PERFETTO = "perfetto"
    NONE = "none"


_SUFFIXES = {RollingFormat.CHROME: ".json.gz", RollingFormat.PERFETTO: ".pftrace.gz"}

Drain = Annotated[bool, typer.Option("--drain", help="Commit and exit when caught up.")]
Host = Annotated[str, option("metrics-host", "The address to listen on.")]
Port = Annotated[
    int | None,
    option("metrics-port", "Port of /metrics, /healthz and /readyz; 0 is any.", min=0, max=65535),
]
Files = Annotated[RollingFormat, option("files", "Format of the rolling trace files, all gzipped.")]
Roll = Annotated[float, option("roll-seconds", "Longest time that a file stays open.", min=0)]
Retention = Annotated[
    str | None, option("retention", "Remove what is older, such as 30d. Default: keep it all.")
]
Grace = Annotated[float, option("grace-seconds", "Wait this long for a better start.", min=0)]
Window = Annotated[float, option("window-seconds", "Keep a flow's half this long.", min=0)]
MaxHalves = Annotated[int, option("max-halves", "Most halves held for each partition.", min=1)]


def shipper(settings: Settings, exit_when_idle: bool = False) -> Runnable:
    from ticktrace_shipper.requests.desk import Sources
    from ticktrace_shipper.shipper import Shipper

    with suppress(ValueError, OSError):  # Each ring takes a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    spool = settings.spool, round(settings.spool_megabytes * 1e6)
    dyno = os.environ.get("MSMONITOR_USE_DAEMON") == "1"
    sources = Sources(settings.open_log, settings.profiler_config_dir, dyno)
    log = settings.open_log()
    return Shipper(log, settings.ring_dir, *spool, sources, settings.host_seconds, exit_when_idle)


def hand_over_rings(settings: Settings) -> None:
    """Jobs that started while this process was their shipper have started none of their own."""
    from ticktrace_shipper.folder import ring_names

    if ring_names(settings.ring_dir) and not ring_folder.shipper_is_external():
        ring_folder.ensure_shipper(str(settings.ring_dir), settings.environment())


def convert(settings: Settings) -> Worker:
    from ticktrace_processors.convert import Convert

    log = settings.open_log()
    return Worker(log, Convert.stage, lambda: Convert(*partition_counts(log)))


def pair(
    settings: Settings,
    grace: float = GRACE_SECONDS,
    window: float = WINDOW_SECONDS,
    max_halves: int = MAX_HALVES,
) -> Worker:
    from ticktrace_processors.pair import Limits, Pair

    if not grace <= window < 1e9:
        raise BadInput(f"--window-seconds is {window}, expected at least --grace-seconds, {grace}")
    log, limits = settings.open_log(), Limits(grace, window, max_halves, bool(settings.brokers))
    return Worker(log, Pair.stage, lambda: Pair(*partition_counts(log), limits))


def partition_counts(log: Log) -> tuple[int, int, int]:
    return log.partitions(Topic.RAW), log.partitions(Topic.HALVES), log.partitions(Topic.TIMELINE)


def trace_sink(
    settings: Settings,
    files: RollingFormat = RollingFormat.CHROME,
    roll: float = ROLL_SECONDS,
    retention: str | None = None,
    roll_bytes: int = ROLL_BYTES,
) -> Worker:
    from ticktrace_sinks.traces import Rolling, TraceSink

    store, rolling = settings.open_store(), Rolling(_SUFFIXES.get(files), roll, roll_bytes)
    seconds = notation.age_ns("--retention", retention) / 1e9 if retention else 0
    return Worker(settings.open_log(), TraceSink.stage, lambda: TraceSink(store, rolling, seconds))


def prometheus_sink(settings: Settings, shard: int = 0, shards: int = 1) -> Runnable:
    from ticktrace_sinks.prometheus import PrometheusSink

    if shard >= shards:
        raise BadInput(f"--shard is {shard}, expected less than --shards, {shards}")
    return Worker(settings.open_log(), PrometheusSink.stage, lambda: PrometheusSink(shard, shards))
