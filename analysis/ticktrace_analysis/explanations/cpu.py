"""A rank is ready to run, and is not given a CPU."""

from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion, percent
from ticktrace_analysis.wording import RAISE_THE_QUOTA

_MAX_GROWTH_OF_WORK = 1.3  # Beyond this, its wait has to have grown twice as much as its work.


@dataclass(frozen=True)
class Throttled:
    """Its control group has used up its CPU quota."""

    cause = Cause.CPU_THROTTLED

    throttled: Reading  # as a share of the time
    quota_cores: float

    def advice(self) -> str:
        return RAISE_THE_QUOTA

    def details(self) -> list[str]:
        return [
            f"A CPU quota of {self.quota_cores:g} cores stopped it for"
            f" {percent(self.throttled.value)} of the time{self.throttled.beside_usual(percent)}."
        ]

    def evidence(self) -> dict[str, Any]:
        return self.throttled.evidence("throttled_share") | {"cpu_quota_cores": self.quota_cores}


@dataclass(frozen=True)
class Contended:
    """Other threads have its cores."""

    cause = Cause.CPU_CONTENTION

    wait: Reading  # as a share of the time
    who: str  # the subject of a sentence

    def advice(self) -> str:
        return (
            "See with `top` what else runs on its cores. If that is this job, give each rank cores"
            " of its own, or fewer threads and workers. If not, stop it, or drain the host."
        )

    def details(self) -> list[str]:
        return [
            f"{self.who} waited for a CPU for {percent(self.wait.value)} of the"
            f" time{self.wait.beside_usual(percent)}."
        ]

    def evidence(self) -> dict[str, Any]:
        return self.wait.evidence("cpu_wait_share")


def quota(suspicion: Suspicion) -> Throttled | None:
    """Ranks of one container share its quota, so it is enough that the suspects wait the most."""
    throttled = suspicion.read(lambda usage: usage.share("throttled_ns").clip(max=1))
    wait = suspicion.read(lambda usage: usage.share("cpu_wait_ns"))
    if not suspicion.accounts_for(min(throttled.value, max(throttled.excess, wait.excess))):
        return None
    millicores = suspicion.read(lambda usage: usage.level("cpu_quota_millicores")).value
    return Throttled(throttled, millicores / 1000)


def contention(suspicion: Suspicion) -> Contended | None:
    """Some waiting is usual on any host, so it needs other ranks or a past to stand out from."""
    names = ("cpu_wait_ns", "workers_cpu_wait_ns") if suspicion.is_in_data else ("cpu_wait_ns",)
    wait = suspicion.read(lambda usage: usage.share(*names))
    who = "Its loader" if suspicion.is_in_data else "It"
    if suspicion.phase in (None, "transfer") and not suspicion.accounts_for(wait.excess):
        wait = suspicion.read(lambda usage: usage.share("threads_cpu_wait_ns"))
        who = "Its threads together"
    if not (wait.basis and suspicion.accounts_for(wait.excess)):
        return None
    # For each step, since a rank that is held up makes fewer of them in a second.
    work = suspicion.read(
        lambda usage: usage.share("cpu_ns", "workers_cpu_ns") * usage.per_step("step"),
        of_like_work=True,
    )
    works_more = work.basis and work.value > _MAX_GROWTH_OF_WORK * work.usual
    if works_more and wait.value * work.usual <= 2 * wait.usual * work.value:
        return None
    return Contended(wait, who)
