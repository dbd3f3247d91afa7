"""The suppress pass: the one place that says which candidate explains which.

A fault is reported once, by its cause. Each function below takes all the candidates, and returns
those that still need reporting. A rule that no function names is always reported.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from ticktrace_analysis.candidates import Candidate, LostTime
from ticktrace_analysis.findings import Identity, Tier
from ticktrace_analysis.gains import Gains
from ticktrace_analysis.model.episodes import MIN_STEPS, WARNING_SHARE
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import COMPUTE
from ticktrace_analysis.rules._stopped import Stop
from ticktrace_analysis.rules.blocking_communication import BlockingCommunication
from ticktrace_analysis.rules.busy_pipeline import BusyPipeline
from ticktrace_analysis.rules.cpu_saturation import BusyHosts, SaturatedSlowdown
from ticktrace_analysis.rules.data_workers import SlowDataWorkers
from ticktrace_analysis.rules.dead import Death
from ticktrace_analysis.rules.deadlock import Deadlock
from ticktrace_analysis.rules.early_exit import EarlyExit
from ticktrace_analysis.rules.hang import Hang
from ticktrace_analysis.rules.input_starvation import DataWait, EmptyQueue
from ticktrace_analysis.rules.late_heartbeats import LateHeartbeats
from ticktrace_analysis.rules.lost_host import LostHost
from ticktrace_analysis.rules.mismatch import Mismatch
from ticktrace_analysis.rules.past_hang import PastHang
from ticktrace_analysis.rules.pause_overhead import PauseOverhead
from ticktrace_analysis.rules.redundant_sync import RedundantSync
from ticktrace_analysis.rules.restart import Restart
from ticktrace_analysis.rules.sequence_imbalance import SequenceImbalance
from ticktrace_analysis.rules.short_of_cpu import ShortOfCpu
from ticktrace_analysis.rules.slow_link import SlowLink
from ticktrace_analysis.rules.slow_worker import SlowWorker
from ticktrace_analysis.rules.slowdown import Slowdown
from ticktrace_analysis.rules.stage_imbalance import StageImbalance
from ticktrace_analysis.rules.straggler import Stalls, Straggler
from ticktrace_analysis.rules.taking_turns import TakingTurns
from ticktrace_analysis.rules.thrashing import Thrashing
from ticktrace_analysis.rules.too_many_threads import TooManyThreads
from ticktrace_analysis.rules.worker_hang import HangOnWorker

_SomeCandidate = TypeVar("_SomeCandidate", bound=Candidate)
_Types = type[_SomeCandidate] | tuple[type[_SomeCandidate], ...]

_MIN_STANDARD_ERRORS = 6  # of a straggler's lateness, among ranks whose work varies
_SLOWDOWNS = (Slowdown, SaturatedSlowdown)
_KINDS_WITHOUT_CAUSE = {Slowdown.kind, SaturatedSlowdown.kind, PauseOverhead.kind}
_SATURATIONS = (BusyHosts, SaturatedSlowdown)
_DELAYS = (
    Straggler,
    TakingTurns,
    StageImbalance,
    SequenceImbalance,
    DataWait,
    BlockingCommunication,
)


def suppress(job: JobModel, candidates: list[Candidate]) -> list[Candidate]:
    """The candidates that no other explains. One that is explained in part loses those ranks."""
    steps: tuple[Callable[[list[Candidate]], list[Candidate]], ...] = (
        _first_cause_explains_the_stop,
        _a_stop_explains_its_last_steps,
        _a_stop_explains_silence,
        partial(_slack_absorbs_lateness, job),
        _a_slow_loader_explains_its_ranks_wait,
        _empty_queues_explain_uneven_steps,
        _unequal_work_explains_uneven_steps,
        partial(_unequal_work_explains_lateness, job),
        _a_slow_worker_explains_the_wait_for_data,
        partial(_a_lack_of_cpu_explains_its_ranks_delays, job),
        _a_cause_explains_blocking_communication,
        _thrashing_is_evidence_for_other_lost_time,
        _a_straggler_explains_its_heavy_stage,
        _a_past_hang_explains_its_one_stall,
        _lost_time_explains_a_past_hang,
        partial(_lost_time_explains_a_slowdown, job),
        _loaders_explain_a_busy_cpu,
        _a_busy_cpu_explains_its_slowdown,
        _a_busy_pipeline_is_evidence_for_others,
    )
    for step in steps:
        candidates = step(candidates)
    if job.is_ambiguous:  # Ranks of different trainings would have been compared.
        return [
            candidate
            for candidate in candidates
            if candidate.summary_without_blame or isinstance(candidate, Restart)
        ]
    return candidates


def _first_cause_explains_the_stop(candidates: list[Candidate]) -> list[Candidate]:
    """A hang ends in deaths by timeout, and a death leaves the other ranks hanging."""
    stops = _of_type(candidates, Stop)
    first = min(stops, key=_distance_from_first_cause, default=None)
    return _without(candidates, [stop for stop in stops if stop is not first])


def _distance_from_first_cause(stop: Stop) -> int:
    """The lowest explains all others. Those further down are what each of them leaves behind."""
    is_death = isinstance(stop, Death)
    in_order = (
        # A clean-up after an exception may enter any collective, but Gloo aborts on a mismatch.
        isinstance(stop, Death) and stop.is_own_fault and not stop.culprit.ending.has_crashed,
        isinstance(stop, Mismatch),
        isinstance(stop, Death) and (stop.is_own_fault or (stop.is_first and stop.is_explained)),
        isinstance(stop, HangOnWorker) and stop.worker is not None,
        isinstance(stop, Hang),
        isinstance(stop, LostHost),
        isinstance(stop, EarlyExit),
        isinstance(stop, Death) and stop.is_first,
        isinstance(stop, Deadlock),
        not is_death,
        is_death,
    )
    return in_order.index(True)


def _a_stop_explains_its_last_steps(candidates: list[Candidate]) -> list[Candidate]:
    """A timeout or a signal's handler ends the step that hung, which then looks like a long one."""
    stops = _of_type(candidates, Stop)
    if not stops or not stops[0].steps:
        return candidates
    since_step = stops[0].steps[0]
    long_steps = _of_type(candidates, (PastHang, LostTime))
    explained = [each for each in long_steps if each.steps and each.steps[0] >= since_step]
    return _without(candidates, explained)


def _a_stop_explains_silence(candidates: list[Candidate]) -> list[Candidate]:
    stops = [candidate for candidate in candidates if candidate.tier == Tier.STOPPED]
    blamed = _ranks_of(stop for stop in stops if not isinstance(stop, PastHang))
    return _without_ranks(candidates, LateHeartbeats, blamed)


def _slack_absorbs_lateness(job: JobModel, candidates: list[Candidate]) -> list[Candidate]:
    """A rank that would only wait longer, if it were on time, costs the job nothing."""
    gains = Gains(job, candidates)
    absorbed = [each for each in gains.by_candidate if gains.share(each) < WARNING_SHARE]
    return _without(candidates, absorbed)


def _a_slow_loader_explains_its_ranks_wait(candidates: list[Candidate]) -> list[Candidate]:
    """A rank that waits longer for data than its peers is a straggler, and no more than that."""
    stragglers = [each for each in _of_type(candidates, Straggler) if not isinstance(each, Stalls)]
    blamed = _ranks_of(straggler for straggler in stragglers if straggler.phase == "data")
    return _without_ranks(candidates, DataWait, blamed)


def _empty_queues_explain_uneven_steps(candidates: list[Candidate]) -> list[Candidate]:
    """Ranks whose batches come late by chance are late by chance."""
    starved = _ranks_of(_of_type(candidates, EmptyQueue))
    if not starved:
        return candidates
    uneven = _of_type(candidates, (Stalls, TakingTurns, SequenceImbalance))
    explained = [each for each in uneven if starved.issuperset(each.ranks or each.witnesses)]
    return _without(candidates, explained)


def _unequal_work_explains_uneven_steps(candidates: list[Candidate]) -> list[Candidate]:
    if not _of_type(candidates, SequenceImbalance):
        return candidates
    return _without(candidates, _of_type(candidates, (Stalls, TakingTurns)))


def _unequal_work_explains_lateness(job: JobModel, candidates: list[Candidate]) -> list[Candidate]:
    """Some rank draws long sequences by chance, and in a pipeline others wait for it unseen."""
    if not (_of_type(candidates, SequenceImbalance) and job.unevenness):
        return candidates
    spread_ns = float(job.unevenness.excess_work_ns.std())

    def is_explained(late: Straggler) -> bool:
        if late.phase == "other":
            return job.layout.has_pipeline
        error_ns = spread_ns / len(late.episode.steps) ** 0.5
        mean_ns = late.episode.lost_ns / len(late.episode.steps)
        return late.phase in COMPUTE and mean_ns < _MIN_STANDARD_ERRORS * error_ns

    return _without(
        candidates, [each for each in _of_type(candidates, Straggler) if is_explained(each)]
    )


def _a_slow_worker_explains_the_wait_for_data(candidates: list[Candidate]) -> list[Candidate]:
    """Half of the wait has to be due to it."""
    lost_ns = max((each.episode.lost_ns for each in _of_type(candidates, SlowWorker)), default=0)
    waits = _of_type(candidates, SlowDataWorkers)
    return _without(candidates, [wait for wait in waits if lost_ns >= wait.episode.lost_ns / 2])


def _a_lack_of_cpu_explains_its_ranks_delays(
    job: JobModel, candidates: list[Candidate]
) -> list[Candidate]:
    """It makes any part of a step longer, on whichever of those ranks it hits at the moment.

    A delay that is twice as large has a cause of its own too.
    """
    for cause_type, effect_types in (
        (TooManyThreads, (ShortOfCpu, *_DELAYS)),
        (ShortOfCpu, _DELAYS),
    ):
        explained = [
            delay
            for lack in _of_type(candidates, cause_type)
            for delay in _of_type(candidates, effect_types)
            if lack.accounts_for(delay)
            if set(lack.ranks or job.hosts) >= set(delay.ranks)
            or len(delay.ranks) == len(job.hosts)
        ]
        candidates = _without(candidates, explained)
    return candidates


def _a_cause_explains_blocking_communication(candidates: list[Candidate]) -> list[Candidate]:
    causes = _of_type(candidates, (RedundantSync, SlowLink, *_SLOWDOWNS))
    blocking = _of_type(candidates, BlockingCommunication)
    return _without(candidates, [each for each in blocking if any(map(each.overlaps, causes))])


def _thrashing_is_evidence_for_other_lost_time(candidates: list[Candidate]) -> list[Candidate]:
    """Peers or a past give a better cost, and the explain pass then finds the cause."""
    thrashing = _of_type(candidates, Thrashing)
    others = _without(_timing_causes(candidates), thrashing) + _of_type(candidates, _SLOWDOWNS)
    return _without(candidates, [each for each in thrashing if any(map(each.overlaps, others))])


def _a_straggler_explains_its_heavy_stage(candidates: list[Candidate]) -> list[Candidate]:
    """Of a stage that has no other rank, or whose ranks are all late."""
    late = _ranks_of(_of_type(candidates, Straggler))
    stages = _of_type(candidates, StageImbalance)
    return _without(candidates, [stage for stage in stages if late.issuperset(stage.ranks)])


def _a_past_hang_explains_its_one_stall(candidates: list[Candidate]) -> list[Candidate]:
    """In a short run, the step of a hang is by itself enough lost time to report."""
    hangs = _of_type(candidates, PastHang)
    explained = [
        stall
        for stall in _of_type(candidates, Straggler)
        if any((hang.steps, hang.ranks) == (stall.steps, stall.ranks) for hang in hangs)
    ]
    return _without(candidates, explained)


def _lost_time_explains_a_past_hang(candidates: list[Candidate]) -> list[Candidate]:
    """The long step is one of an episode that is reported already."""
    causes = _timing_causes(candidates)
    explained = [
        hang
        for hang in _of_type(candidates, PastHang)
        if any(hang.overlaps(cause) and hang.ranks in ([], cause.ranks) for cause in causes)
    ]
    return _without(candidates, explained)


def _lost_time_explains_a_slowdown(job: JobModel, candidates: list[Candidate]) -> list[Candidate]:
    """Half of it has to be due to faults that began with it, or that are in the same phase.

    The trend goes further back than each rank's steps, so earlier looks' faults count too.
    """
    causes = [(each.identity, each.places, each.share) for each in job.courses]
    causes += [
        (cause.identity, cause.steps, cause.episode.share)
        for cause in _of_type(candidates, LostTime)
        if cause.steps
    ]
    explained = []
    for slowdown in _of_type(candidates, _SLOWDOWNS):
        first, last = slowdown.steps or (0, 0)
        shares = {
            identity: share
            for identity, (began, ended), share in causes
            if _may_explain_a_slowdown(identity) and began <= last and first <= ended
            if identity.phase == slowdown.phase or began >= first - MIN_STEPS
        }
        if sum(shares.values()) >= max(slowdown.episode.share / 2, WARNING_SHARE):
            explained.append(slowdown)
    return _without(candidates, explained)


def _may_explain_a_slowdown(identity: Identity) -> bool:
    """A lack of CPU shares its kind with `SaturatedSlowdown`, and is in no one phase."""
    return identity.kind not in _KINDS_WITHOUT_CAUSE or identity.phase is None


def _loaders_explain_a_busy_cpu(candidates: list[Candidate]) -> list[Candidate]:
    """The explain pass gives the CPU's load to the finding about data, as its evidence."""
    others = [*_timing_causes(candidates), *_of_type(candidates, PastHang)]
    if not any(other.phase == "data" for other in others):
        return candidates
    return _without(candidates, _of_type(candidates, _SATURATIONS))


def _a_busy_cpu_explains_its_slowdown(candidates: list[Candidate]) -> list[Candidate]:
    """`SaturatedSlowdown` says both that the CPU is busy and that the job has slowed."""
    saturated = _of_type(candidates, SaturatedSlowdown)
    if not saturated:
        return candidates
    same = [each for each in _of_type(candidates, Slowdown) if any(map(each.overlaps, saturated))]
    return _without(candidates, [*same, *_of_type(candidates, BusyHosts)])


def _a_busy_pipeline_is_evidence_for_others(candidates: list[Candidate]) -> list[Candidate]:
    starved = [candidate for candidate in candidates if candidate.ranks_waiting_for_data]
    covered = _ranks_of([*starved, *_of_type(candidates, _SATURATIONS)])
    return _without_ranks(candidates, BusyPipeline, covered)


def _timing_causes(candidates: list[Candidate]) -> list[Candidate]:
    """The candidates that say why steps are long. No rule counts a pause in a step's length."""
    causes = _of_type(candidates, (LostTime, EmptyQueue))
    return [cause for cause in causes if not isinstance(cause, (*_SLOWDOWNS, PauseOverhead))]


def _of_type(candidates: list[Candidate], types: _Types[_SomeCandidate]) -> list[_SomeCandidate]:
    return [candidate for candidate in candidates if isinstance(candidate, types)]


def _ranks_of(candidates: Iterable[Candidate]) -> set[int]:
    return {rank for candidate in candidates for rank in candidate.ranks}


def _without(candidates: list[Candidate], explained: Iterable[Candidate]) -> list[Candidate]:
    dropped = set(explained)
    return [candidate for candidate in candidates if candidate not in dropped]


def _without_ranks(
    candidates: list[Candidate], of_type: type[Candidate], explained: set[int]
) -> list[Candidate]:
    """Takes these ranks out of the candidates of one type, and drops those that have none left."""
    kept = []
    for candidate in candidates:
        if not isinstance(candidate, of_type) or explained.isdisjoint(candidate.ranks):
            kept.append(candidate)
        elif not explained.issuperset(candidate.ranks):
            kept.append(candidate.for_ranks(sorted(set(candidate.ranks) - explained)))
    return kept
