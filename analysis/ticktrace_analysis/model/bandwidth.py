"""Each flow's bus bandwidth in some steps, beside that of flows like it and its own past."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import number_distinct, run_starts
from ticktrace_analysis.model.groups import CommunicationGroup
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_analysis.model.traffic import Operation
from ticktrace_schemas.rows import Array


class FlowBandwidth(NamedTuple):
    """One flow. Bandwidths are bus bytes in a second."""

    group: CommunicationGroup
    operation: Operation
    size_bytes: int  # of one call
    hosts: list[str]
    bandwidth: float
    peers_bandwidth: float | None  # the median of the other groups like it, if there are any
    best_bandwidth: float | None  # of its own, over a few steps
    blocking_share: float  # of the steps' time


class Bandwidth:
    """A *pace* is nanoseconds for a bus byte. Arrays are by index into `flows`."""

    def __init__(self, history: History, times: StepTimes, hosts: dict[int, str]) -> None:
        self.flows = history.traffic.flows
        self.samples, self.sample_rows = history.traffic.during(times.steps)
        self._groups = history.groups.all
        self._hosts = hosts
        self._wall_ns = max(float(times.step_ns.sum()), 1)
        self._hosts_by_group: dict[int, list[str]] = {}

    def group_of(self, flow: int) -> CommunicationGroup:
        """The group that a flow is in."""
        return self._groups[int(self.flows["group"][flow])]

    def hosts_of(self, group: CommunicationGroup) -> list[str]:
        """The hosts of a group's members, in order."""
        if group.id not in self._hosts_by_group:
            hosts = {self._hosts[rank] for rank in group.finished if rank in self._hosts}
            self._hosts_by_group[group.id] = sorted(hosts)
        return self._hosts_by_group[group.id]

    def pace_in(self, is_chosen: Array) -> Array:
        """Each flow's pace in these samples; NaN if it has none."""
        samples = self.samples[is_chosen]
        busy_ns = self._sums(samples, "busy_ns")
        return np.asarray(
            np.where(busy_ns > 0, busy_ns, np.nan) / self._sums(samples, "bus_bytes").clip(min=1)
        )

    @cached_property
    def pace(self) -> Array:
        """Each flow's pace in all the steps."""
        return self.pace_in(np.ones(len(self.samples), bool))

    @cached_property
    def blocking_share(self) -> Array:
        """The share of the time for which each flow's transfers block."""
        return np.asarray(self._sums(self.samples, "transfer_ns") / self._wall_ns)

    @cached_property
    def host_counts(self) -> Array:
        """How many hosts each flow spans."""
        return np.array([len(self.hosts_of(self._groups[each])) for each in self.flows["group"]])

    @cached_property
    def peers_pace(self) -> Array:
        """The lower median of the flows of its operation and size, and of as many ranks and hosts.

        It is NaN for a flow that has no other like it.
        """
        peers_pace = np.full(len(self.flows), np.nan)
        known = np.flatnonzero(~np.isnan(self.pace))
        if not len(known):
            return peers_pace
        flows = self.flows[known]
        members = np.array([len(self._groups[each].finished) for each in flows["group"]])
        columns = flows["operation"], flows["size_class"], members, self.host_counts[known]
        kinds = number_distinct(*(column.astype(np.int64) for column in columns))
        order = np.lexsort((self.pace[known], kinds))
        counts = np.bincount(kinds)
        middles = np.flatnonzero(run_starts(kinds[order])) + (counts - 1) // 2
        medians = np.where(counts > 1, self.pace[known][order[middles]], np.nan)
        peers_pace[known] = medians[kinds]
        return peers_pace

    def describe(self, flow: int, pace: float | None = None) -> FlowBandwidth:
        """A flow's figures, at its pace in all the steps or at another."""
        group = self.group_of(flow)
        best_pace = self.flows["best_ns_per_byte"][flow]
        if self.pace[flow] < best_pace < np.inf:  # Its last few steps are in no best yet.
            best_pace = self.pace[flow]
        return FlowBandwidth(
            group=group,
            operation=Operation(self.flows["operation"][flow]),
            size_bytes=int(self.flows["bytes"][flow]),
            hosts=self.hosts_of(group),
            bandwidth=1e9 / float(pace or self.pace[flow]),
            peers_bandwidth=_per_second(self.peers_pace[flow]),
            best_bandwidth=_per_second(best_pace),
            blocking_share=float(self.blocking_share[flow]),
        )

    def by_host(self) -> dict[str, float]:
        """For each host, the bus bandwidth of all its flows that span hosts."""
        bus_bytes = Counter[str]()
        busy_ns = Counter[str]()
        sums = (self._sums(self.samples, name).tolist() for name in ("bus_bytes", "busy_ns"))
        for flow, (of_flow, ns) in enumerate(zip(*sums, strict=True)):
            if self.host_counts[flow] > 1:
                for host in self.hosts_of(self.group_of(flow)):
                    bus_bytes[host] += of_flow
                    busy_ns[host] += ns
        return {host: 1e9 * bus_bytes[host] / ns for host, ns in sorted(busy_ns.items()) if ns}

    def _sums(self, samples: Array, name: str) -> Array:
        return np.bincount(samples["flow"], samples[name], len(self.flows))


def _per_second(pace: float) -> float | None:
    return 1e9 / float(pace) if 0 < pace < np.inf else None
