"""What diagnosis could not see. With any of these, "No findings" does not mean healthy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.findings import BlindSpot, RenderedFinding, Tier
from ticktrace_analysis.model.episodes import WARNING_SHARE
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import PAUSES
from ticktrace_analysis.wording import at_call_site, name_ranks, seconds, subject_and_verb, where
from ticktrace_schemas.resources import SAMPLED, Source

KINDS = (
    "diagnosis_error",
    "ambiguous_trainers",
    "missing_ranks",
    "missing_attempts",
    "no_steps",
    "no_collectives",
    "untraced_workers",
    "missing_evidence",
    "missing_events",
    "missing_files",
    "long_wait",
    "ended_while_stalled",
    "narrowed",
    "truncated",
)
_MAX_RANKS = 1 << 20
_MAX_ERROR_CHARACTERS = 200
_WITHOUT_PASS = {
    "suppress": "all findings are withheld, as they might name ranks that only waited",
    "explain": "a finding may lack its cause",
    "cost": "a finding may lack its cost, and be worse than its severity says",
}


class _Evidence(NamedTuple):
    """A source of a rank's resources."""

    bit: int  # of `sources`
    name: str
    missed: str
    way_out: str
    bit_means_unread: bool = False
    is_often_absent: bool = False  # on ordinary hosts, and so told only where it may have mattered


_EVIDENCE = (
    _Evidence(Source.PROCESS, "The process", "growing memory", "Mount `/proc` for the job."),
    _Evidence(
        Source.SCHEDULER,
        "The wait for a CPU",
        "contention",
        "It needs a kernel that has `/proc/self/schedstat`, which a sandbox may hide.",
    ),
    _Evidence(
        Source.UNREAD_DEVICE,
        "The GPU",
        "its throttling and its errors",
        "Install `nvidia-ml-py` in the job's Python, and see that `nvidia-smi` answers there.",
        bit_means_unread=True,
    ),
    _Evidence(
        Source.UNREAD_INFINIBAND,
        "InfiniBand",
        "a link's errors",
        "Let the shipper read `/sys/class/infiniband/*/ports/*/counters`.",
        bit_means_unread=True,
    ),
    _Evidence(
        Source.CGROUP_CPU,
        "The cgroup",
        "a CPU quota",
        "It needs `/sys/fs/cgroup` mounted for the job, and the library's C extension.",
        is_often_absent=True,
    ),
    _Evidence(
        Source.PRESSURE,
        "The pressure",
        "a host that is short of CPU, memory or storage",
        "It needs a kernel that is booted with `psi=1`, and the library's C extension.",
        is_often_absent=True,
    ),
    _Evidence(
        Source.DISK,
        "The use of disks",
        "slow storage",
        "It needs a kernel that has `/proc/self/io`.",
        is_often_absent=True,
    ),
)


def find(job: JobModel, findings: list[RenderedFinding]) -> list[BlindSpot]:
    """The blind spots of a diagnosed job: its trace's, and then those of the view that read it."""
    return [
        *_diagnosis_errors(job),
        *_ambiguous_trainers(job),
        *_missing_ranks(job),
        *_missing_attempts(job),
        *_no_steps(job),
        *_no_collectives(job),
        *_untraced_workers(job),
        *_missing_evidence(job, findings),
        *_missing_events(job),
        *_long_wait(job, findings),
        *_ended_while_stalled(job, findings),
        *job.view_limits,
    ]


def _diagnosis_errors(job: JobModel) -> Iterator[BlindSpot]:
    errors = job.history.errors
    for name, error in errors.failed_rules.items():
        yield _error(f"The rule `{name}` failed, so what it looks for would be missed", error)
    for name, error in errors.failed_passes.items():
        yield _error(f"The `{name}` pass of diagnosis failed, so {_WITHOUT_PASS[name]}", error)
    for name, error in errors.failed_sources.items():
        yield _error(f"Some events could not be read as `{name}`, and are left out", error)


def _error(consequence: str, error: str) -> BlindSpot:
    summary = f"{consequence}. The error was {error[:_MAX_ERROR_CHARACTERS]}"
    return BlindSpot("diagnosis_error", summary)


def _ambiguous_trainers(job: JobModel) -> Iterator[BlindSpot]:
    if job.is_ambiguous:
        yield BlindSpot(
            "ambiguous_trainers",
            "Other trainers with the same ranks ran at the same time and cannot be told from these,"
            " so ranks are not compared. Give each rank its own `RANK`, and each training its own"
            " `MASTER_PORT` or `TICKTRACE_ATTEMPT`.",
        )


def _missing_ranks(job: JobModel) -> Iterator[BlindSpot]:
    present = {stream.rank for stream in job.attempt.processes} | job.rank_states.keys()
    size = min(max(job.attempt.world_size, max(present) + 1), _MAX_RANKS)
    if len(present) < size:
        absent = [rank for rank in range(size) if rank not in present]
        verb = "Import" if job.attempt.is_imported else "Trace"
        yield BlindSpot(
            "missing_ranks",
            f"There is no trace of training on {name_ranks(absent)} of {size:,}, where a fault"
            f" would be missed. {verb} every rank.",
        )


def _missing_attempts(job: JobModel) -> Iterator[BlindSpot]:
    if job.attempt.is_first and job.attempt.restart_count:
        yield BlindSpot(
            "missing_attempts",
            f"torchrun's restart count is {job.attempt.restart_count}, but no earlier attempt was"
            " read. One that fails before its first event is only in the job's own log.",
        )


def _no_steps(job: JobModel) -> Iterator[BlindSpot]:
    if job.stoppage.is_from_dumps:
        yield BlindSpot("no_steps", "Flight Recorder has no steps, so no time was compared.")
        return
    if not len(job.history.times()):
        way_out = "Choose other steps." if job.is_excerpt else "Mark steps with `ticktrace.step`."
        if any(state.is_starting for state in job.rank_states.values()):
            way_out = "If the job trains, mark its steps with `ticktrace.step`."
        yield BlindSpot(
            "no_steps", f"No finished step was seen, so no time was compared. {way_out}"
        )
        return
    without_steps = job.trainers.keys() - job.history.last_step.keys()
    if without_steps:
        yield BlindSpot(
            "no_steps",
            f"No finished step of {name_ranks(without_steps)} was seen, so the comparison is"
            f" without {'them' if len(without_steps) > 1 else 'it'}.",
        )


def _no_collectives(job: JobModel) -> Iterator[BlindSpot]:
    has_peers = len(job.trainers) > 1 or job.attempt.world_size > 1
    if has_peers and len(job.history.times()) and not job.history.has_waits:
        yield BlindSpot(
            "no_collectives",
            "No collective was seen to block, so waiting for another rank looks like work. Put"
            " `ticktrace.collective` around the job's communication and the wait for its result.",
        )


def _untraced_workers(job: JobModel) -> Iterator[BlindSpot]:
    if not len(job.times):
        return
    share = job.times.longest("worker_wait").sum() / job.times.wall_ns.sum()
    if share >= WARNING_SHARE and not job.role_processes:
        yield BlindSpot(
            "untraced_workers",
            f"The trainers wait for other processes {min(share, 1):.0%} of the time, and no task of"
            " those was traced. Start them under `ticktrace run` too.",
        )


def _missing_evidence(job: JobModel, findings: list[RenderedFinding]) -> Iterator[BlindSpot]:
    """Goes by each rank's last sample. A trace without any, such as an import, lacks nothing."""
    times = job.times
    if not (len(times) and SAMPLED in times.layers):
        return
    is_sampled = times[SAMPLED] > 0
    columns = np.flatnonzero(is_sampled.any(axis=0))
    last_rows = len(times) - 1 - is_sampled[::-1].argmax(axis=0)
    sources = times["sources"][last_rows[columns], columns].astype(np.int64)
    has_unexplained_loss = any(
        each.tier == Tier.LOST_TIME and each.cause == "unknown" for each in findings
    )
    for evidence in _EVIDENCE:
        is_missing = (sources & evidence.bit > 0) == evidence.bit_means_unread
        if is_missing.any() and (has_unexplained_loss or not evidence.is_often_absent):
            ranks = times.ranks[columns[is_missing]].tolist()
            yield BlindSpot(
                "missing_evidence",
                f"{evidence.name} could not be read on {name_ranks(ranks)}, so {evidence.missed}"
                f" would be missed there. {evidence.way_out}",
            )


def _missing_events(job: JobModel) -> Iterator[BlindSpot]:
    count = sum(dropped + missing for dropped, missing in job.lost_events.values())
    if count:
        yield BlindSpot(
            "missing_events", f"Events were dropped or have not arrived: {count:,} of them."
        )


def _long_wait(job: JobModel, findings: list[RenderedFinding]) -> Iterator[BlindSpot]:
    """A pause or a start-up that hangs looks like a healthy one until its allowance is over."""
    if job.attempt.state != "running" or any(each.kind in ("hang", "dead") for each in findings):
        return
    idle = {state.rank for state in job.stoppage.idle}
    if not idle:
        return
    waits = job.stoppage.waits
    awaited = {rank for rank in waits.awaited_by(idle) if not waits.waits_for_others(rank)}
    wait = waits.for_ranks(awaited)
    if not (awaited and wait and wait.waiting & idle):
        return
    waiting = sorted(wait.waiting & idle)
    first = job.rank_states.get(min(awaited))
    place = f", which is {where(first)}{at_call_site(first)}" if first else ""
    yield BlindSpot(
        "long_wait",
        f"For {seconds(job.rank_states[waiting[0]].idle_ns)},"
        f" {subject_and_verb(waiting, 'has', 'have')} waited in `{wait.name}` for"
        f" {name_ranks(awaited)}{place if len(awaited) == 1 else ''}. A start-up, a pause or other"
        " work may take that long, so it is no hang yet.",
    )


def _ended_while_stalled(job: JobModel, findings: list[RenderedFinding]) -> Iterator[BlindSpot]:
    """A job that handles the signal which ends its hang exits like one that has finished."""
    if job.attempt.state == "running" or not job.rank_states:
        return
    if any(each.kind in ("hang", "dead") and each.severity == "critical" for each in findings):
        return
    stalled_ns = {rank: ns for rank, ns in _idle_at_end_ns(job).items() if ns > job.hang_limit_ns}
    if stalled_ns:
        yield BlindSpot(
            "ended_while_stalled",
            f"The job ended after {name_ranks(stalled_ns)} had stood still for"
            f" {seconds(min(stalled_ns.values()))}, which may have been a hang. If that was work,"
            " put `ticktrace.span` around its parts.",
        )


def _idle_at_end_ns(job: JobModel) -> dict[int, int]:
    """By rank, for how long it may have stood still when the job ended.

    A signal's handler that exits closes every span, so a stall may look like a long last step.
    """
    states = job.rank_states
    idle_ns = {rank: state.idle_ns for rank, state in states.items() if not state.is_excused}
    if len(job.times):
        # Ranks wait in the next step for one that saves a checkpoint.
        paused_ns = np.nan_to_num(job.times.during(slice(-2, None)).total(PAUSES)).max(axis=1).sum()
        last_step_ns = np.nan_to_num(job.times["step"][-1]) - paused_ns
        for rank, step_ns in zip(job.times.ranks.tolist(), last_step_ns.tolist(), strict=True):
            idle_ns[rank] = max(int(step_ns), idle_ns.get(rank, 0))
    return idle_ns
