"""`ticktrace loadgen`: sends a simulated job with the pipeline beside it."""

import time
from contextlib import closing

from ticktrace_cli.workers import claiming
from ticktrace_cli.workers.group import StopSignals
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_loadgen import sending
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_loadgen.sending import SentLoad
from ticktrace_loadgen.shape import JobShape
from ticktrace_settings.settings import Settings


def send_job(
    settings: Settings,
    shape: JobShape,
    *,
    job: str,
    host_ranks: int,
    seconds: int,
    fast: bool,
    files: RollingFormat,
) -> SentLoad:
    """Sends the job in real time, or with `fast` at once, as if it had just ended."""
    signals = StopSignals()
    with (
        claiming.claimed_for_job(settings) as claimed,
        closing(Pipeline(claimed, files)) as pipeline,
        closing(claimed.open_log()) as log,
    ):
        now_ns = time.time_ns()
        start_ns = now_ns - seconds * 10**9 if fast else now_ns
        hosts = SimulatedHosts(
            SimulatedJob(shape), job, f"loadgen-{now_ns:x}", host_ranks, start_ns
        )
        sent = sending.send(log, hosts, seconds, not fast, lambda: signals.received)
        pipeline.flush([job], wait=not settings.brokers)
        pipeline.conclude([job])
    return sent
