"""The ranks work as fast as before, and what they send takes longer."""

from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion
from ticktrace_analysis.model.step_times import OWN_PARTS
from ticktrace_analysis.wording import CHECK_THE_NETWORK, duration

_MIN_SHARE_IN_COMMUNICATION = 0.75  # of the lost time


@dataclass(frozen=True)
class SlowerCommunication:
    """Even the rank that is blocked least is blocked for longer than it was."""

    cause = Cause.SLOW_LINK

    blocked: Reading  # in a step

    def advice(self) -> str:
        return CHECK_THE_NETWORK

    def details(self) -> list[str]:
        return [
            f"No rank takes longer for its own work. Communication blocks each for"
            f" {duration(self.blocked.value)} or more{self.blocked.beside_usual(duration)}."
        ]

    def evidence(self) -> dict[str, Any]:
        return {"blocked_ms": round(self.blocked.value / 1e6, 2)}


def slow_link(suspicion: Suspicion) -> SlowerCommunication | None:
    """It needs a past, and a link: several hosts, or several devices."""
    job = suspicion.job
    before = suspicion.before
    during = suspicion.during
    has_links = job.history.uses_device or len(set(job.hosts.values())) > 1
    if suspicion.has_culprit or not (before and has_links):
        return None
    lost_ns = suspicion.lost_share * during.per_step("step").mean()
    own_growth_ns = during.per_step(*OWN_PARTS, "gc") - before.per_step(*OWN_PARTS, "gc")
    now_ns, then_ns = (float(each.per_step("wait", "transfer").min()) for each in (during, before))
    blocked = Reading(now_ns, then_ns, "before")
    is_in_communication = blocked.excess >= _MIN_SHARE_IN_COMMUNICATION * lost_ns
    if not is_in_communication or own_growth_ns.max() > lost_ns / 3:
        return None
    return SlowerCommunication(blocked)
