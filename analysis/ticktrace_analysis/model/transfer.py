"""How much of the time that a rank is blocked in communication is the network's.

A collective ends on all its ranks at once, so the rank that is blocked least has waited for nobody.
"""

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, distinct, number_distinct
from ticktrace_analysis.model.episodes import WARNING_SHARE
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_analysis.model.spans import match_collectives
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import STORED_PARTS

_PAUSES = {"checkpoint": Part.CHECKPOINT, "evaluation": Part.EVALUATION, "compile": Part.COMPILE}


def parts_ns(rows: SparseTable, calls: SparseTable, places: Array) -> dict[str, Array]:
    """By key of a `StepTimes` that takes any time, its nanoseconds in each of these summaries.

    `calls` has their collectives, with the attempt's group ids. A step needs all its ranks.
    """
    names = (name for name in (*STORED_PARTS, "overlapped") if f"{name}_ns" in rows.arrays)
    ns = {name: rows[f"{name}_ns"] for name in names} | {"step": rows["duration_ns"]}
    blocked_ns = ns.pop("blocked", rows["blocked_ns"])
    ns["wait"] = blocked_ns + ns.get("worker_wait", 0) + ns.get("capture", 0)
    if not len(calls) or "blocking_ns" not in calls.arrays:
        return ns

    row = np.repeat(np.arange(len(rows)), rows["collectives"])
    transfer_ns = _least_blocking_ns(calls, places.take(row), rows["rank"].take(row))
    if "paused_ns" in calls.arrays:
        # Inside a pause, the wait for other ranks is no part of it, and the transfer is.
        waited_ns = np.minimum(calls["blocking_ns"] - transfer_ns, calls["paused_ns"])
        for name in _PAUSES.keys() & ns.keys():
            in_pause = _sum_by_row(row, waited_ns * (calls["pause"] == _PAUSES[name]), len(rows))
            moved_ns = np.minimum(in_pause, ns[name])
            ns[name] = ns[name] - moved_ns
            ns["wait"] += moved_ns
        transfer_ns = transfer_ns * (calls["paused_ns"] == 0)
    ns["transfer"] = np.minimum(_sum_by_row(row, transfer_ns, len(rows)), blocked_ns)
    ns["wait"] -= ns["transfer"]
    if "loading_ns" in rows.arrays and "data" in ns:
        hidden_ns = _data_behind_wait_ns(ns, rows["loading_ns"], places)
        ns["wait"] -= hidden_ns
        ns["data"] = ns["data"] + hidden_ns
    return ns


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


def _sum_by_row(row: Array, values: Array, row_count: int) -> Array:
    return np.bincount(row, values, row_count).astype(np.int64)


def _least_blocking_ns(calls: SparseTable, step: Array, rank: Array) -> Array:
    """The least time for which each one's collective blocks any rank; 0 if that is not known."""
    is_message = calls["traits"] & Trait.MESSAGE > 0
    # A wait for a collective of an earlier step is compared with the other ranks' waits for it.
    group = calls["group"].astype(np.int32) * 2 + (calls["traits"] & Trait.WAIT > 0)
    seq = calls["seq"]
    if is_message.any():
        # Both ends of a message may wait, as in a pipeline's bubble. Some message like it does not.
        messages = np.flatnonzero(is_message)
        alike = number_distinct(group[messages], step[messages], calls["bytes"][messages])
        others = np.flatnonzero(~is_message)
        ids = np.empty(len(calls), np.int64)
        ids[messages] = alike
        matched = match_collectives(group[others], seq[others], step[others], rank[others])
        ids[others] = matched + alike.max() + 1
    else:
        ids = match_collectives(group, seq, step, rank)

    least_ns = np.full(ids.max() + 1, INT64_MAX)
    np.minimum.at(least_ns, ids, calls["blocking_ns"])
    can_be_matched = (group >= 0) & (~is_message | (seq >= 0))
    return np.asarray(least_ns.take(ids) * can_be_matched)
