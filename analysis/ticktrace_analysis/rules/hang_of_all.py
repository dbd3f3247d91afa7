"""A hang in which no traced rank stands out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.parts import JOINING
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import NO_CULPRIT, at_call_site, name_ranks, seconds, where

_MAX_HOSTS_TOLD = 8


@dataclass(kw_only=True, eq=False)
class HangOnUntraced(Standstill):
    """Ranks wait for others that have no trace. One alone is to blame; of several, any may be."""

    untraced: list[int]

    def summary(self, job: JobModel) -> str:
        waits = self.who_waits(job).removeprefix("; ")
        summary = f"{waits} for {name_ranks(self.untraced)}, of which nothing is known"
        return summary if self.ranks else f"{NO_CULPRIT}: {summary}"

    def advice(self, job: JobModel) -> str:
        if self.is_from_dump:
            return "A rank that has died leaves no dump. Look at its log and at its host."
        return "Check that those ranks have started, and trace them too."

    def details(self, job: JobModel) -> list[str]:
        return self.time_details(job) + self.wait_details()

    def evidence(self, job: JobModel) -> dict[str, Any]:
        # The rest of the usual evidence would be about a rank that only waits.
        evidence = super().evidence(job)
        kept = ("state", "idle_seconds", "collective", "group", "seq", "ranks_waiting", "stacks")
        return {name: evidence[name] for name in kept if name in evidence} | {
            "untraced_ranks": self.untraced
        }


@dataclass(kw_only=True, eq=False)
class HangOfAll(Standstill):
    """All ranks stand still, or all members are in a collective that does not complete."""

    def summary(self, job: JobModel) -> str:
        lasted = "the ranks stand still"
        if not self.is_from_dump:
            verb = "had" if self.has_ended_job else "has"
            lasted = f"no rank {verb} moved for {seconds(self.timed.idle_ns)}"
        if not self.wait:
            place = where(self.culprit) + at_call_site(self.culprit)
            return f"{NO_CULPRIT}: {lasted}; {name_ranks([self.culprit.rank])} is {place}"
        hosts = job.hosts_of(self.wait.members)
        on_hosts = f" on {', '.join(hosts[:_MAX_HOSTS_TOLD])}" if hosts else ""
        if len(hosts) > _MAX_HOSTS_TOLD:
            on_hosts += f" and {len(hosts) - _MAX_HOSTS_TOLD} more hosts"
        return (
            f"{NO_CULPRIT}: {lasted}; all have entered `{self.wait.name}` of the group"
            f" `{self.wait.group}` ({name_ranks(self.wait.members)}{on_hosts}), and it does not"
            " complete"
        )

    def advice(self, job: JobModel) -> str:
        if self.wait:
            return (
                "The evidence singles out no rank. Check the network and the devices of the group's"
                " hosts. `NCCL_DEBUG=INFO` names a link that fails."
            )
        return "Look for something that all ranks use: a file system, a server, a lock."

    def evidence(self, job: JobModel) -> dict[str, Any]:
        evidence = super().evidence(job)
        return (
            evidence | {"group_hosts": job.hosts_of(self.wait.members)} if self.wait else evidence
        )


def detect(job: JobModel) -> Iterator[Standstill]:
    """Yields the hang, unless a rank is at work that the stuck ones may be waiting for."""
    held_up = job.stoppage.held_up
    if not held_up or job.stoppage.is_tidying_up:
        return
    states = job.rank_states
    awaited = job.stoppage.waits.awaited_by(held_up)
    untraced = awaited - states.keys()
    if (job.stoppage.busy and not job.stoppage.has_timed_out) or any(
        states[r].waits_for_worker for r in held_up
    ):
        return

    if untraced:
        wait = job.stoppage.waits.for_ranks(untraced)
        assert wait
        first = states[min(wait.waiting)]
        yield HangOnUntraced(
            culprit=first,
            timed=first,
            ranks=sorted(untraced) if len(untraced) == 1 else [],
            untraced=sorted(untraced),
            wait=wait,
            cause=Cause.NEVER_JOINED if wait.name == JOINING else Cause.UNKNOWN,
        )
        return

    # The oldest collective that lacks nobody holds up all the others.
    complete = [
        wait for wait in job.stoppage.waits.all if not wait.absent and wait.waiting & held_up
    ]
    whole = [wait for wait in complete if wait.waiting == wait.members] or complete
    wait = min(whole, key=lambda wait: wait.waiting.isdisjoint(awaited), default=None)
    first = states[min(wait.waiting & held_up if wait else held_up)]
    if job.stoppage.has_hung(first):
        # A device that hangs in a kernel looks the same as a link that has failed.
        is_on_host = wait and not (job.history.uses_device or job.stoppage.is_from_dumps)
        yield HangOfAll(
            culprit=first,
            timed=first,
            witnesses=sorted(held_up)[:4],
            wait=wait,
            cause=Cause.NETWORK if is_on_host else _common_cause(job, bool(wait)),
        )


def _common_cause(job: JobModel, is_in_collective: bool) -> Cause:
    phases = {job.rank_states[rank].phase for rank in job.stoppage.held_up}
    return Cause.LOADER_STUCK if phases == {"data"} and not is_in_collective else Cause.UNKNOWN
