"""Asks a running job for a capture, waits until it has come through, and writes it."""

from contextlib import closing

from ticktrace._shared import selectors
from ticktrace_cli import console
from ticktrace_cli.capture.follower import Follower
from ticktrace_cli.capture.options import CaptureOptions, recorded_steps
from ticktrace_cli.capture.request import LEAD_SECONDS, RequestTracker
from ticktrace_cli.capture.targets import find_targets
from ticktrace_cli.exporting import save_trace
from ticktrace_cli.workers import claiming
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_query import Traces
from ticktrace_schemas.errors import RetryLater
from ticktrace_settings.settings import Settings
from ticktrace_transport.flush import send_flush

_FLUSH_SECONDS = 10.0
_MARGIN_NS = 10**9


def take(settings: Settings, options: CaptureOptions) -> None:
    """Raises RetryLater if a rank has not recorded, having written what the others have."""
    settings.require_log()
    with (
        claiming.claimed_for_job(settings) as claimed,
        closing(Pipeline(claimed, RollingFormat.CHROME)),
        closing(claimed.open_log()) as log,
        closing(Follower(log, options.job)) as follower,
    ):
        targets = find_targets(follower, Traces(settings), options)
        for lead_seconds in LEAD_SECONDS:
            request = RequestTracker(log, follower, options, targets, lead_seconds)
            console.say(request.describe())
            request.run()
            if not request.needs_later_steps:
                break
        flush_id = send_flush(log, options.job)  # It brings the flows through.
        follower.read_until(lambda: follower.has_flushed(flush_id), _FLUSH_SECONDS)
        if request.saved:
            _write(settings, options, request)
    problems = request.problems()
    if problems:
        raise RetryLater("; ".join(problems))


def _write(settings: Settings, options: CaptureOptions, request: RequestTracker) -> None:
    attempts = Traces(settings).attempts(options.job)
    job = next((each for each in attempts if request.targets[0].stream in each.streams), None)
    if not job:
        raise RetryLater(f"the capture is in the log, but not in {settings.store}; set --store")
    captures = {answer["stream"] for answer in request.saved}
    if captures == {None} and request.recording.profiler_level != "LevelNone":
        console.warn(["there are no operators: the job runs neither PyTorch nor MindSpore"])

    steps = recorded_steps(request.recording)
    since_ns = min(answer["start_ns"] for answer in request.saved)
    until_ns = max(answer["end_ns"] for answer in request.saved)
    # Other epochs have steps of the same numbers, and a device finishes these after its host.
    margin_ns = until_ns - since_ns + _MARGIN_NS if steps else 0
    trace = job.trace(
        ranks=[stream.rank for stream in request.targets],
        steps=selectors.format_ranges(steps) or None,
        since=since_ns - margin_ns,
        until=until_ns + margin_ns,
        captures=captures,
    )
    save_trace(trace, job, options.outputs)
