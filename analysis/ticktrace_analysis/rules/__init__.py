"""The rules. Each is one module here, and one line in `RULES`.

A rule's module has a `Candidate` subclass, and a function `detect(job)` that yields instances.
It reads the job alone, and never another rule's result; `passes/suppress.py` says which candidate
explains which. On a running job it is called every second, so it must not block or keep state.
A rule that raises is logged, counted, and shown as a blind spot.
"""

from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.model.job import JobModel

Rule = Callable[[JobModel], Iterable[Candidate]]

# A new rule can go anywhere. The order only breaks ties between findings that are equally bad.
RULES = (
    "dead",
    "lost_host",
    "early_exit",
    "mismatch",
    "deadlock",
    "hang",
    "hang_of_all",
    "worker_hang",
    "past_hang",
    "non_finite",
    "divergence",
    "gradient_exchange",
    "straggler",
    "slow_worker",
    "gc_pauses",
    "pause_overhead",
    "stage_imbalance",
    "input_starvation",
    "data_workers",
    "sequence_imbalance",
    "taking_turns",
    "redundant_sync",
    "slow_link",
    "blocking_communication",
    "slowdown",
    "cpu_saturation",
    "short_of_cpu",
    "too_many_threads",
    "thrashing",
    "busy_pipeline",
    "memory_growth",
    "late_heartbeats",
    "lost_events",
    "restart",
)


@cache
def load(name: str) -> Rule:
    """The `detect` function of the rule that has this name."""
    rule: Rule = import_module(f"{__name__}.{name}").detect
    return rule


def kinds() -> set[str]:
    """Every kind of finding that the rules can give."""
    modules = (import_module(f"{__name__}.{name}") for name in RULES)
    return {
        value.kind
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Candidate) and hasattr(value, "kind")
    }
