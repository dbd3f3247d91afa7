"""How much of the time that a rank is blocked in communication is the network's.

A collective ends on all its ranks at once, so the rank that is blocked least has waited for nobody.
"""

import numpy as np

from ticktrace_analysis.model.arrays import distinct
from ticktrace_analysis.model.episodes import WARNING_SHARE
from ticktrace_analysis.model.matching import MatchedCalls
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import STORED_PARTS

_PAUSES = {"checkpoint": Part.CHECKPOINT, "evaluation": Part.EVALUATION, "compile": Part.COMPILE}


def parts_ns(rows: SparseTable, matched: MatchedCalls, places: Array) -> dict[str, Array]:
    """By key of a `StepTimes` that takes any time, its nanoseconds in each of these summaries."""
    calls = matched.calls
    names = (name for name in (*STORED_PARTS, "overlapped") if f"{name}_ns" in rows.arrays)
    ns = {name: rows[f"{name}_ns"] for name in names} | {"step": rows["duration_ns"]}
    blocked_ns = ns.pop("blocked", rows["blocked_ns"])
    ns["wait"] = blocked_ns + ns.get("worker_wait", 0) + ns.get("capture", 0)
    if not len(calls) or "blocking_ns" not in calls.arrays:
        return ns

    transfer_ns = matched.transfer_ns
    if "paused_ns" in calls.arrays:
        # Inside a pause, the wait for other ranks is no part of it, and the transfer is.
        waited_ns = np.minimum(calls["blocking_ns"] - transfer_ns, calls["paused_ns"])
        for name in _PAUSES.keys() & ns.keys():
            in_pause = matched.sum_by_row(waited_ns * (calls["pause"] == _PAUSES[name]))
            moved_ns = np.minimum(in_pause, ns[name])
            ns[name] = ns[name] - moved_ns
            ns["wait"] += moved_ns
        transfer_ns = transfer_ns * (calls["paused_ns"] == 0)
    ns["transfer"] = np.minimum(matched.sum_by_row(transfer_ns), blocked_ns)
    ns["wait"] -= ns["transfer"]
    if "loading_ns" in rows.arrays and "data" in ns:
        hidden_ns = _data_behind_wait_ns(ns, rows["loading_ns"], places)
        ns["wait"] -= hidden_ns
        ns["data"] = ns["data"] + hidden_ns
    return ns


def call_totals(matched: MatchedCalls) -> dict[str, Array]:
    """The keys of a `StepTimes` that sum up a rank's calls, where it has any such."""
    calls = matched.calls
    traits = calls["traits"]
    totals = {}
    is_all_to_all = traits & Trait.ALL_TO_ALL > 0
    if is_all_to_all.any():
        sizes = calls["bytes"].clip(min=0)
        is_uneven = (matched.least(sizes) < -matched.least(-sizes)).take(matched.ids)
        totals["uneven_bytes"] = matched.sum_by_row(sizes * (is_all_to_all & is_uneven))
    is_early = traits & Trait.BEFORE_BACKWARD > 0
    if is_early.any():
        kind = Trait.REDUCES | Trait.SYNCHRONISES
        is_all_reduce = traits & (kind | Trait.SCATTERS | Trait.IN_FORWARD) == kind
        sizes = calls["bytes"].clip(min=0) * is_all_reduce
        totals["reduced_bytes"] = matched.sum_by_row(sizes)
        totals["early_reduced_bytes"] = matched.sum_by_row(sizes * is_early)
        blocking_ns = calls["blocking_ns"] * (is_all_reduce & is_early)
        totals["early_reduction"] = matched.sum_by_row(blocking_ns)
    return totals


def _data_behind_wait_ns(ns: dict[str, Array], loading_ns: Array, places: Array) -> Array:
    """How much of its wait for peers each starved device would else have waited for its own data.

    Where all loaders are as slow, a host that happens to be ahead has its device wait in the
    collective, and its peers would seem late.
    """
    steps, step = distinct(places)
    longest_ns = np.zeros(len(steps), np.int64)
    np.maximum.at(longest_ns, step, ns["data"])
    hidden_ns = np.minimum(loading_ns - (ns["step"] - ns["wait"]), longest_ns[step] - ns["data"])
    # The host of a device that is fed may merely be blocked by it, in a copy of the next batch.
    is_starved = ns["data"] >= WARNING_SHARE * ns["step"]
    return np.asarray(np.minimum(hidden_ns, ns["wait"]).clip(min=0) * is_starved)
