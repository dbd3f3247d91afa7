"""A job that has stopped moving, and the rank that the others wait for, or had waited for."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.parts import JOINING, PHASES, Part, classify
from ticktrace_analysis.model.stops import loaders
from ticktrace_analysis.model.stops.loaders import LoaderWorker
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import at_call_site, seconds, subject_and_verb, where

_MAX_GROUPS_COUNTED = 64
_OTHER_DATA = "other data"

_ADVICE = {
    Cause.STOPPED: "It has had SIGSTOP, or a debugger holds it. `kill -CONT {pid}` resumes it.",
    Cause.DEVICE_ERRORS: "Look for an Xid in its host's `dmesg`, and check its device and link.",
    Cause.NEVER_JOINED: "Look at what it does before `init_process_group`, and at its host's file"
    " systems. If it is only slow, give that call a longer timeout.",
    Cause.LOADER_STUCK: "Look at the storage that its loader reads, and for a lock that a worker"
    " has inherited by fork. The loader's `timeout` turns such a hang into an error.",
    Cause.STUCK_IN_CODE: "Look at what it does there that the other ranks do not.",
}
_AFTER_PAUSE = (
    "Share the {pause} among the ranks or move it off the training thread, or give the process"
    " group a timeout that is longer."
)


@dataclass(kw_only=True, eq=False)
class Hang(Standstill):
    """A hang that some ranks are to blame for."""

    worker: LoaderWorker | None = None  # that is stuck
    pause: str | None = None  # "checkpoint" or "evaluation"

    def summary(self, job: JobModel) -> str:
        summary = self._what_they_do(job)
        if self.worker:
            summary += f"; its loader's worker (pid {self.worker.pid}) is stuck in `fetch`"
            summary += f", at {self.worker.call_site}" if self.worker.stack else ""
        return summary + self.who_waits(job)

    def advice(self, job: JobModel) -> str:
        if self.pause and self.cause == Cause.STUCK_IN_CODE:
            return _AFTER_PAUSE.format(pause=self.pause)
        return _ADVICE[self.cause].format(pid=self.culprit.stream.pid)

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job)
        if self.cause == Cause.STOPPED and not self.culprit.has_failed:
            evidence["state"] = "stopped"
        if self.pause:
            evidence["pause"] = self.pause
        if self.worker:
            evidence["worker_pid"] = self.worker.pid
            evidence["worker_span"] = "fetch"
            evidence["worker_stack"] = self.worker.stack
        return evidence

    def _what_they_do(self, job: JobModel) -> str:
        def they(singular: str, plural: str) -> str:
            return subject_and_verb(self.ranks, singular, plural)

        culprit = self.culprit
        site = "" if self.worker else at_call_site(culprit)
        if self.cause == Cause.DEVICE_ERRORS:
            name = job.stoppage.waits.behind_on_device[culprit.rank].name
            return f"{they('has', 'have')} not completed `{name}` on the device, though peers have"
        if self.is_from_dump:
            return f"{they('has', 'have')} stopped launching collectives"
        if self.cause == Cause.NEVER_JOINED:
            place = f" {where(culprit)}" if culprit.innermost_span or not site else ""
            stood = f"still{place}{site if place else site.removeprefix(',')}"
            if job.stoppage.failed:
                return f"{they('never joined, and was', 'never joined, and were')} {stood}"
            return f"{they('has not joined, and is', 'have not joined, and are')} {stood}"
        if self.timed is not culprit:
            place = where(culprit) if culprit.innermost_span else f"at work {where(culprit)}"
            if self.pause:
                place = f"in {self.pause} after step {culprit.step_number}"
            return f"{they('was', 'were')} still {place}{site}"
        how = "stopped" if self.cause == Cause.STOPPED else "stuck"
        lasted = f"{how} {where(culprit)} for {seconds(culprit.idle_ns)}"
        if job.stoppage.failed:
            return f"{they('was', 'were')} {lasted}{site}, until the job ended"
        return f"{they('has', 'have')} been {lasted}{site}"


def detect(job: JobModel) -> Iterator[Hang]:
    """Yields the ranks that hold the others up, and wait for nobody themselves."""
    held_up = job.stoppage.held_up
    stopped = {state.rank for state in job.stoppage.idle if state.is_stopped}
    if not (held_up or stopped):
        return
    waits = job.stoppage.waits
    awaited = waits.awaited_by(held_up)
    by_themselves = _by_themselves(job)
    stuck = by_themselves & held_up
    # A pause and a start-up have their allowance only for as long as the job lives.
    overdue = {state.rank for state in job.stoppage.idle} if job.stoppage.failed else set()
    if job.stoppage.has_timed_out or job.stoppage.is_from_dumps:
        overdue |= {rank for rank in by_themselves if _has_outlasted_a_wait(job, rank)}

    suspects_in_order = [
        (stopped, Cause.STOPPED),
        (held_up & waits.behind_on_device.keys(), Cause.DEVICE_ERRORS),
        (stuck & awaited, None),
        (stuck - waits.by_rank.keys() if waits.for_unknown & held_up else set(), None),
        (by_themselves & overdue & awaited, None),
        (set() if awaited else _out_of_line(job, stuck), None),
    ]
    for suspects, cause in suspects_in_order:
        if suspects:
            yield _blame(job, suspects, cause)
            return


def _by_themselves(job: JobModel) -> set[int]:
    """The ranks that could go on: they have neither left nor gone silent, and wait for nobody."""
    waits = job.stoppage.waits
    free = {
        rank
        for rank, state in job.rank_states.items()
        if not (waits.waits_for_others(rank) or rank in waits.for_unknown or state.waits_for_worker)
        if state.has_failed or state.stack_sample.dump or not state.has_ended
    }
    # A collective that all have entered holds them all, unless some are seen to be past it.
    jammed = (wait.waiting for wait in waits.all if wait.waiting == wait.members <= free)
    return free.difference(job.stoppage.silent, waits.on_device, *jammed)


def _has_outlasted_a_wait(job: JobModel, rank: int) -> bool:
    """Whether a rank was still there when the first of the others timed out."""
    state = job.rank_states[rank]
    if job.stoppage.is_from_dumps or not state.has_ended:
        return True
    return not state.has_waited and state.end_ns >= (job.stoppage.first_timeout_ns or 0)


def _out_of_line(job: JobModel, stuck: set[int]) -> set[int]:
    """Where no collective says who waits, the stuck ranks that stand apart from the rest."""
    states = job.rank_states
    if not stuck or job.stoppage.is_from_dumps or job.stoppage.is_tidying_up:
        return set()
    if job.stoppage.busy:  # The stuck may only be waiting for these, unless these have stepped on.
        newest_step = max(states[rank].step for rank in job.stoppage.busy)
        return {rank for rank in stuck if states[rank].step < newest_step - 1}
    everyone = [states[rank] for rank in sorted(job.stoppage.held_up)]
    if any(state.waits_for_worker for state in everyone):
        return set()  # The others wait for these ranks, and these for a process that is no rank.
    # On a device, what a host has open says only how far it has run ahead.
    is_comparable = not (job.history.uses_device and job.stoppage.waits.all)
    return _outliers(job, everyone) & stuck if is_comparable else set()


def _outliers(job: JobModel, stuck: list[RankState]) -> set[int]:
    """The ranks that stand elsewhere than most, or else those that have come the least far."""
    if len(stuck) == 1:
        return {stuck[0].rank}
    locations = {state.rank: _location(state) for state in stuck}
    ((usual, count),) = Counter(locations.values()).most_common(1)
    if count > len(stuck) / 2:
        return {rank for rank, location in locations.items() if location != usual}
    if len({state.collectives[0].name for state in stuck if state.collectives}) > 1:
        return set()
    progress = {state.rank: _progress(job, state) for state in stuck}
    min_progress = min(progress.values())
    behind = {rank for rank in progress if progress[rank] == min_progress}
    return behind if len(behind) <= len(stuck) / 2 else set()


def _location(state: RankState) -> Hashable:
    """A value that is equal for ranks that stand at the same point of the script."""
    if not state.collectives:
        return state.step, state.position
    newest = state.collectives[-1]
    return newest.name, newest.group_id, newest.seq


def _progress(job: JobModel, state: RankState) -> tuple[int, int, int]:
    """A value that is greater for a rank that has come further."""
    groups = job.history.groups.all[:_MAX_GROUPS_COUNTED]
    collectives = sum(group.finished.get(state.rank, 0) for group in groups)
    phase = PHASES.index(state.phase) if state.phase else -1
    return collectives, state.step, phase


def _blame(job: JobModel, culprits: set[int], cause: Cause | None) -> Hang:
    culprit = job.rank_states[min(culprits)]
    wait = job.stoppage.waits.for_ranks(culprits)
    pause = culprit.pause or _last_pause(culprit)
    if not cause:
        if culprit.stream.role != "trainer" or (wait and wait.name == JOINING):
            cause = Cause.NEVER_JOINED
        elif _waits_for_batch(culprit) and culprit.idle_ns >= _longest_wait_ns(job) / 2:
            cause = Cause.LOADER_STUCK
        else:
            cause = Cause.STUCK_IN_CODE

    # A rank that is at work has no time of its own to give.
    waiting = sorted(wait.waiting - culprits) if wait else []
    has_own_clock = culprit.idle_ns > job.hang_limit_ns and cause != Cause.NEVER_JOINED
    timed = job.rank_states[waiting[0]] if waiting and not has_own_clock else culprit
    hang = Hang(
        culprit=culprit, timed=timed, ranks=sorted(culprits), wait=wait, cause=cause, pause=pause
    )
    if cause == Cause.LOADER_STUCK:
        hang.pause = None
        workers = loaders.fetching(culprit.stream, job.attempt.streams, job.history)
        hang.worker = max(workers, key=lambda worker: worker.fetch_ns, default=None)
    return hang


def _waits_for_batch(state: RankState) -> bool:
    """A batch that a handler's exit has kept from being trained on is `other data`."""
    return state.is_in(Part.DATA) or state.position.span == _OTHER_DATA


def _longest_wait_ns(job: JobModel) -> int:
    return max((job.rank_states[rank].idle_ns for rank in job.stoppage.held_up), default=0)


def _last_pause(state: RankState) -> str | None:
    """An evaluation that is at work is between its batches as often as not."""
    if state.is_in(Part.STEP) or state.step < 0:
        return None
    ended = (span for span in reversed(state.last_spans) if span.end_ns <= state.progress_ns)
    last = next(ended, None)
    is_evaluation = (
        last
        and last.name != _OTHER_DATA
        and classify(last.category, last.name)[0] == Part.EVALUATION
    )
    return "evaluation" if is_evaluation else None
