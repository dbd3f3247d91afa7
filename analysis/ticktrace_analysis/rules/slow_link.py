"""Some groups move their bytes far more slowly than groups like them do, or than they did."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.bandwidth import Bandwidth, FlowBandwidth
from ticktrace_analysis.model.episodes import MIN_STEPS_BEFORE, WARNING_SHARE, Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.model.usage import Usage
from ticktrace_analysis.wording import (
    CHECK_THE_NETWORK,
    NO_CULPRIT,
    counted,
    duration,
    ms,
    name_ranks,
    size,
)
from ticktrace_schemas.rows import Array

_MIN_RATIO = 2  # of a slow flow's pace to the usual
_MAX_RATIO_OF_SOUND = 1.5
_MIN_SIZE_OF_WITNESS = 0.25  # of the slow calls. Far smaller ones are quick on any link.
_MAX_CPU_WAIT = 0.5  # of the lost time. A rank that waits longer for a CPU is slow to send.
_STANDS_OUT = 4  # times the next host's figure
_MIN_DELAY_NS = 1e6
_STEPS_BEFORE = 100


class _Delay(NamedTuple):
    """The one host all of whose connections are slow."""

    host: str
    round_trip_ns: float
    others_ns: float  # of the next host


@dataclass(kw_only=True, eq=False)
class SlowLink(LostTime):
    """Transfers that take too long. A host is named only if the evidence leaves no other."""

    kind = "communication"

    flow: FlowBandwidth  # the one that loses most
    usual_bandwidth: float
    slow_groups: int
    link_errors: int  # of the host at fault
    delay: _Delay | None

    def summary(self, job: JobModel) -> str:
        flow = self.flow
        who = f"the link of {self.hosts[0]} is slow" if self.ranks else NO_CULPRIT
        return (
            f"{who}: `{flow.operation.name.lower()}` of {name_ranks(flow.group.finished)} moves"
            f" {size(flow.bandwidth)}/s against {size(self.usual_bandwidth)}/s, which costs"
            f" {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        if not self.ranks:
            return f"{CHECK_THE_NETWORK} Run nccl-tests on pairs of that group's hosts."
        return "Drain the host, and have its adapter, its cable and its switch port checked."

    def details(self, job: JobModel) -> list[str]:
        flow = self.flow
        is_of_peers = self.usual_bandwidth == flow.peers_bandwidth
        basis = "that of groups like it" if is_of_peers else "its own best"
        details = [
            f"That is its bus bandwidth for calls of {size(flow.size_bytes)}, beside {basis}.",
            f"The group spans {counted(len(flow.hosts), 'host')}.",
        ]
        if self.ranks and self.slow_groups > 1:
            details.append(f"That host is in each of the {self.slow_groups:,} slow groups.")
        if self.link_errors:
            details.append(f"Its InfiniBand ports counted {counted(self.link_errors, 'error')}.")
        if self.delay:
            details.append(
                f"Its quickest connection takes {duration(self.delay.round_trip_ns)} for a round"
                f" trip, and no other host's more than {duration(self.delay.others_ns)}."
            )
        return details

    def evidence(self, job: JobModel) -> dict[str, Any]:
        flow = self.flow
        return {
            "group": flow.group.name,
            "group_hosts": flow.hosts,
            "collective": flow.operation.name.lower(),
            "bytes": flow.size_bytes,
            "bus_bytes_per_second": round(flow.bandwidth),
            "usual_bus_bytes_per_second": round(self.usual_bandwidth),
            "slow_groups": self.slow_groups,
            "link_errors": self.link_errors,
            "round_trip_ms": ms(self.delay.round_trip_ns) if self.delay else None,
        }


def detect(job: JobModel) -> Iterator[SlowLink]:
    """Yields the time that the worst-placed rank loses in slow transfers."""
    bandwidth = job.bandwidth
    samples = bandwidth.samples
    if not len(samples):
        return
    usual_pace = np.fmin(bandwidth.peers_pace, bandwidth.flows["best_ns_per_byte"])
    # Within a host, a job that computes on the CPU only copies memory.
    usual_pace[(bandwidth.host_counts < 2) & (not job.history.uses_device)] = np.inf
    needed = usual_pace[samples["flow"]] * samples["bus_bytes"] / samples["busy_ns"].clip(min=1)
    lost_ns = np.where(
        needed <= 1 / _MIN_RATIO, samples["transfer_ns"] * (1 - needed.clip(0, 1)), 0
    )
    by_step_ns = _lost_by_step_ns(job, lost_ns)
    episode = episodes.find_lasting(by_step_ns, job.times.step_ns, job.is_short_run)
    episode = episode and _by_blocking_before(job.times, episode)
    if not episode:
        return

    is_during = np.isin(bandwidth.sample_rows, episode.affected)
    pace = bandwidth.pace_in(is_during)
    by_flow_ns = np.bincount(samples["flow"], lost_ns * is_during, len(pace))
    worst = int(by_flow_ns.argmax())
    flow = bandwidth.describe(worst, pace[worst])
    usage = Usage(job.times, slice(episode.steps[0], episode.steps[-1] + 1))
    if _is_short_of_cpu(job, usage, flow, episode):
        return
    is_telling = bandwidth.flows["bytes"] >= _MIN_SIZE_OF_WITNESS * flow.size_bytes
    is_slow = (pace >= _MIN_RATIO * usual_pace) & (by_flow_ns >= by_flow_ns[worst] / 4)
    is_slow[worst] = True
    is_sound = is_telling & (pace < _MAX_RATIO_OF_SOUND * usual_pace) & np.isfinite(usual_pace)
    suspects = _suspects(bandwidth, is_slow, is_sound)
    errors = _least_by_host(job, usage.total("link_errors"), suspects)
    delay = _delay_of_one_host(job, usage, episode, suspects)
    host = suspects[0] if len(suspects) == 1 else _standing_out(errors) or (delay and delay.host)
    hosts = [host] if host and len(set(job.hosts.values())) > 1 else []
    yield SlowLink(
        episode=episode,
        times=job.times,
        cause=Cause.SLOW_LINK,
        phase="transfer",
        ranks=job.ranks_on(hosts),
        hosts=hosts,
        witnesses=sorted(flow.group.finished)[:2],
        flow=flow,
        usual_bandwidth=1e9 / float(usual_pace[worst]),
        slow_groups=len(np.unique(bandwidth.flows["group"][is_slow])),
        link_errors=int(sum(errors[each] for each in hosts)),
        delay=delay if delay and delay.host in hosts else None,
    )


def _lost_by_step_ns(job: JobModel, lost_ns: Array) -> Array:
    """A rank's groups communicate one after another, and groups without a common rank at once.

    The job would gain no more than the least that any rank loses so, or waits.
    """
    bandwidth = job.bandwidth
    slow = np.flatnonzero(lost_ns)
    if not len(slow):
        return np.zeros(len(job.times))
    by_group_ns = np.zeros((len(job.history.groups.all), len(job.times)))
    groups = bandwidth.flows["group"][bandwidth.samples["flow"][slow]]
    np.add.at(by_group_ns, (groups, bandwidth.sample_rows[slow]), lost_ns[slow])
    by_rank_ns = np.zeros_like(job.times["step"])
    for group in np.unique(groups).tolist():
        is_member = np.isin(job.times.ranks, list(job.history.groups.finished(group)))
        by_rank_ns[:, is_member] += by_group_ns[group][:, None]
    at_most_ns = np.fmin.reduce(by_rank_ns + job.times["wait"], axis=1)
    return np.asarray(np.fmin(by_rank_ns.max(axis=1), at_most_ns), np.float64)


def _by_blocking_before(times: StepTimes, episode: Episode) -> Episode | None:
    """Where there are earlier steps, it costs how much longer even the least blocked rank is.

    That has the waits that slow transfers cause, and none of those for a rank that is late.
    """
    first = int(episode.steps[0])
    if first < MIN_STEPS_BEFORE:
        return episode
    blocked_ns = times.total(("wait", "transfer"))
    usual_ns = median(blocked_ns[max(first - _STEPS_BEFORE, 0) : first], axis=0)
    growth_ns = median(blocked_ns[episode.affected] - usual_ns, axis=0)
    lost_ns = float(np.fmin.reduce(growth_ns)) * len(episode.affected)
    share = lost_ns / float(times.step_ns[episode.affected].sum())
    return replace(episode, lost_ns=lost_ns, share=share) if share >= WARNING_SHARE else None


def _is_short_of_cpu(job: JobModel, usage: Usage, flow: FlowBandwidth, episode: Episode) -> bool:
    """Whether some member waits for a CPU for so much longer than before, or than other ranks."""
    is_member = np.isin(job.times.ranks, list(flow.group.finished))
    wait = np.nan_to_num(usage.share("threads_cpu_wait_ns"))
    before = Usage(job.times, slice(episode.steps[0])).share("threads_cpu_wait_ns")
    excess = wait - np.where(np.isnan(before), wait.min(), before)
    return bool(excess[is_member].max(initial=0) > _MAX_CPU_WAIT * episode.share)


def _suspects(bandwidth: Bandwidth, is_slow: Array, is_sound: Array) -> list[str]:
    """The hosts that are in every slow group, and in no sound one that spans hosts."""

    def hosts_of(is_chosen: Array) -> list[set[str]]:
        flows = np.flatnonzero(is_chosen).tolist()
        return [set(bandwidth.hosts_of(bandwidth.group_of(flow))) for flow in flows]

    is_of_slow_group = np.isin(bandwidth.flows["group"], bandwidth.flows["group"][is_slow])
    sound = hosts_of(is_sound & ~is_of_slow_group & (bandwidth.host_counts > 1))
    return sorted(set.intersection(*hosts_of(is_slow)).difference(*sound))


def _delay_of_one_host(
    job: JobModel, during: Usage, episode: Episode, hosts: list[str]
) -> _Delay | None:
    """Two hosts share all their delay. One that was always far away has not become slow."""
    trips_ns = _least_by_host(job, during.level("round_trip_ns"), hosts)
    host = _standing_out(trips_ns) if len(hosts) > 2 and all(trips_ns.values()) else None
    if not host:
        return None
    before = Usage(job.times, slice(episode.steps[0])).level("round_trip_ns")
    before_ns = _least_by_host(job, before, hosts)[host]
    if trips_ns[host] < max(_STANDS_OUT * before_ns, _MIN_DELAY_NS):
        return None
    return _Delay(host, trips_ns[host], sorted(trips_ns.values())[-2])


def _least_by_host(job: JobModel, by_rank: Array, hosts: list[str]) -> dict[str, float]:
    """For each of these hosts, the least figure above 0 of any of its ranks; or 0."""
    figures = dict.fromkeys(hosts, 0.0)
    for rank, figure in zip(job.times.ranks.tolist(), by_rank.tolist(), strict=True):
        host = job.hosts.get(rank)
        if host in figures and figure > 0:
            figures[host] = min(figures[host] or figure, figure)
    return figures


def _standing_out(figures: dict[str, float]) -> str | None:
    """The host whose figure is far above all others, if there is one."""
    hosts = sorted(figures, key=figures.__getitem__)
    if len(hosts) < 2 or figures[hosts[-1]] <= _STANDS_OUT * max(figures[hosts[-2]], 1):
        return None
    return hosts[-1]
