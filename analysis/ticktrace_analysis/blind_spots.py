"""What diagnosis could not see. With any of these, "No findings" does not mean healthy."""

from collections.abc import Iterator

from ticktrace_analysis.findings import BlindSpot, RenderedFinding, name_ranks
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules import endings

KINDS = (
    "ambiguous_trainers",
    "missing_ranks",
    "missing_attempts",
    "no_steps",
    "no_collectives",
    "missing_events",
    "missing_files",
    "ended_while_stalled",
    "narrowed",
    "truncated",
)
_MAX_RANKS = 1 << 20


def find(job: JobModel, findings: list[RenderedFinding]) -> list[BlindSpot]:
    """Those of the job's own trace, and then those of the view that has read it."""
    return [
        *_ambiguous_trainers(job),
        *_missing_ranks(job),
        *_missing_attempts(job),
        *_no_steps(job),
        *_no_collectives(job),
        *_missing_events(job),
        *_ended_while_stalled(job, findings),
        *job.view_limits,
    ]


def _ambiguous_trainers(job: JobModel) -> Iterator[BlindSpot]:
    if job.is_ambiguous:
        yield BlindSpot(
            "ambiguous_trainers",
            "Other trainers with the same ranks ran at the same time and cannot be told from these,"
            " so ranks are not compared. Give each rank its own `RANK`, and each training its own"
            " `MASTER_PORT` or `TICKTRACE_ATTEMPT`.",
        )


def _missing_ranks(job: JobModel) -> Iterator[BlindSpot]:
    present = {stream.rank for stream in job.attempt.processes}
    size = min(max(job.attempt.world_size, max(present) + 1), _MAX_RANKS)
    if len(present) < size:
        absent = [rank for rank in range(size) if rank not in present]
        verb = "Import" if job.attempt.streams[0].imported else "Trace"
        yield BlindSpot(
            "missing_ranks",
            f"There is no trace of training on {name_ranks(absent)} of {size:,}, where a fault"
            f" would be missed. {verb} every rank.",
        )


def _missing_attempts(job: JobModel) -> Iterator[BlindSpot]:
    if job.attempt.is_first and job.attempt.failures:
        yield BlindSpot(
            "missing_attempts",
            f"torchrun's restart count is {job.attempt.failures}, but no earlier attempt was read."
            " One that fails before its first event is only in the job's own log.",
        )


def _no_steps(job: JobModel) -> Iterator[BlindSpot]:
    times = job.history.times()
    if not len(times):
        way_out = "Choose other steps." if job.is_excerpt else "Mark steps with `ticktrace.step`."
        yield BlindSpot(
            "no_steps", f"No finished step was seen, so no time was compared. {way_out}"
        )
    elif stepless := sorted(job.trainers.keys() - job.history.last_step.keys()):
        yield BlindSpot(
            "no_steps",
            f"No finished step of {name_ranks(stepless)} was seen, so the comparison is without"
            f" {'them' if stepless[1:] else 'it'}.",
        )


def _no_collectives(job: JobModel) -> Iterator[BlindSpot]:
    has_peers = len(job.trainers) > 1 or job.attempt.world_size > 1
    if has_peers and len(job.history.times()) and not job.history.has_communication:
        yield BlindSpot(
            "no_collectives",
            "No collective was traced, so waiting for another rank looks like work. Put"
            " `ticktrace.collective` around the job's communication.",
        )


def _missing_events(job: JobModel) -> Iterator[BlindSpot]:
    if count := sum(dropped + missing for dropped, missing in job.lost.values()):
        yield BlindSpot(
            "missing_events", f"Events were dropped or have not arrived: {count:,} of them."
        )


def _ended_while_stalled(job: JobModel, findings: list[RenderedFinding]) -> Iterator[BlindSpot]:
    """A job that handles the signal which ends its hang exits like one that has finished."""
    is_told = any(f.kind == "hang" and f.severity == "critical" for f in findings)
    if not is_told and (stalled_ns := endings.stalled(job)):
        seconds = min(stalled_ns.values()) / 1e9
        yield BlindSpot(
            "ended_while_stalled",
            f"The job ended after {name_ranks(stalled_ns)} had stood still for {seconds:,.0f} s,"
            " which may have been a hang. If that was work, put `ticktrace.span` around its parts.",
        )
