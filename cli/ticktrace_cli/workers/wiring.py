"""Makes each worker from the settings. A worker's code is imported only when it is made."""

import os
import resource
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING

from ticktrace._shared import ring_folder
from ticktrace_cli.workers.group import Runnable
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport.log import Log
from ticktrace_transport.worker import Worker

if TYPE_CHECKING:
    from ticktrace_analysis.live.capture_plans import CaptureExchange

GRACE_SECONDS = 5.0
WINDOW_SECONDS = 300.0
MAX_HALVES = 1_000_000
ROLL_SECONDS = 300.0
ROLL_BYTES = 128_000_000


class RollingFormat(StrEnum):
    """The format of the trace files that the trace sink writes beside the store."""

    CHROME = "chrome"
    PERFETTO = "perfetto"
    NONE = "none"


_SUFFIXES = {RollingFormat.CHROME: ".json.gz", RollingFormat.PERFETTO: ".pftrace.gz"}


def shipper(settings: Settings, exit_when_idle: bool = False) -> Runnable:
    """The worker that sends this host's rings to `raw`."""
    from ticktrace_shipper.requests.router import RequestSources
    from ticktrace_shipper.shipper import Shipper

    with suppress(ValueError, OSError):  # Each ring takes a descriptor.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    uses_dyno = os.environ.get("MSMONITOR_USE_DAEMON") == "1"
    return Shipper(
        settings.open_log(),
        settings.ring_dir,
        settings.spool,
        round(settings.spool_megabytes * 1e6),
        RequestSources(settings.open_log, settings.profiler_config_dir, uses_dyno),
        settings.host_seconds,
        exit_when_idle,
    )


def hand_over_rings(settings: Settings) -> None:
    """Starts a shipper for the jobs that began while this process was theirs, and so have none."""
    from ticktrace_shipper.folder import ring_names

    if ring_names(settings.ring_dir) and not ring_folder.shipper_is_external():
        ring_folder.ensure_shipper(str(settings.ring_dir), settings.environment())


def convert(settings: Settings) -> Worker:
    """The worker that turns ticks into Unix time."""
    from ticktrace_processors.convert import Convert

    log = settings.open_log()
    return Worker(log, Convert.name, lambda: Convert(*partition_counts(log)))


def pair(
    settings: Settings,
    grace: float = GRACE_SECONDS,
    window: float = WINDOW_SECONDS,
    max_halves: int = MAX_HALVES,
) -> Worker:
    """The worker that joins each flow's end to its start."""
    from ticktrace_processors.pair import Pair, PairLimits

    if not grace <= window < 1e9:
        raise BadInput(f"--window-seconds is {window}, expected at least --grace-seconds, {grace}")
    log = settings.open_log()
    limits = PairLimits(grace, window, max_halves, bool(settings.brokers))
    return Worker(log, Pair.name, lambda: Pair(*partition_counts(log), limits))


def summarize(settings: Settings) -> Worker:
    """The worker that sums up each step."""
    from ticktrace_processors.summarize import Summarize

    log = settings.open_log()
    return Worker(log, Summarize.name, lambda: Summarize(log.partitions(Topic.STEPS)))


def partition_counts(log: Log) -> tuple[int, int, int]:
    """How many partitions `raw`, `halves` and `timeline` have."""
    return log.partitions(Topic.RAW), log.partitions(Topic.HALVES), log.partitions(Topic.TIMELINE)


def trace_sink(
    settings: Settings,
    files: RollingFormat = RollingFormat.CHROME,
    roll: float = ROLL_SECONDS,
    roll_bytes: int = ROLL_BYTES,
    on_commit: Callable[[str], None] | None = None,
    trace_wait_seconds: float | None = None,
) -> Worker:
    """The worker that stores the events."""
    from ticktrace_sinks.traces import Rolling, TraceSink

    store = settings.open_store()
    rolling = Rolling(_SUFFIXES.get(files), roll, roll_bytes, trace_wait_seconds=trace_wait_seconds)
    return Worker(settings.open_log(), TraceSink.name, lambda: TraceSink(store, rolling, on_commit))


def step_sink(settings: Settings, roll: float = ROLL_SECONDS) -> Worker:
    """The worker that stores the summaries, and the incidents of running jobs."""
    from ticktrace_sinks.steps import StepSink

    store = settings.open_store()
    return Worker(settings.open_log(), StepSink.name, lambda: StepSink(store, roll))


def incident_watch(settings: Settings, captures: "CaptureExchange | None" = None) -> Worker:
    """The worker that finds a running job's incidents where there is no Prometheus sink."""
    from ticktrace_sinks.prometheus import IncidentWatch

    return Worker(settings.open_log(), IncidentWatch.name, lambda: IncidentWatch(captures))


def prometheus_sink(
    settings: Settings, captures: "CaptureExchange | None" = None, shard: int = 0, shards: int = 1
) -> Runnable:
    """The worker that keeps the jobs' metrics and live findings."""
    from ticktrace_sinks.prometheus import PrometheusSink

    if shard >= shards:
        raise BadInput(f"--shard is {shard}, expected less than --shards, {shards}")
    return Worker(
        settings.open_log(),
        PrometheusSink.name,
        lambda: PrometheusSink(shard, shards, captures=captures),
    )
