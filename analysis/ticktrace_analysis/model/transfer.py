"""How much of the time that a rank is blocked in communication is the network's.

A collective ends on all its ranks at once, so the rank that is blocked least has waited for nobody.
"""

import numpy as np

from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_analysis.model.spans import match_collectives, number_distinct
from ticktrace_schemas.rows import Array


def transfer_ns(spans: Array) -> Array:
    """For each collective, message and wait, the nanoseconds of it that are transfer."""
    can_be_matched = (spans["part"] == Part.COLLECTIVE) | (spans["seq"] >= 0)
    matched = np.flatnonzero(can_be_matched & (spans["group"] >= 0))
    transfer = np.zeros(len(spans))
    if len(matched):
        transfer[matched] = _least_blocking_ns(spans.take(matched))
    return transfer


def _least_blocking_ns(spans: Array) -> Array:
    """The least time for which each one's collective blocks any rank, shared among its waits."""
    is_async = spans["traits"] & Trait.ASYNC > 0
    blocking_ns = np.where(is_async, 0, spans["end"] - spans["start"]).astype(np.float64)
    collective = match_collectives(spans)
    of_rank_ns: Array = blocking_ns
    if (spans["traits"] & (Trait.ASYNC | Trait.WAIT)).any():
        of_rank = number_distinct(collective, spans["rank"])
        of_rank_ns = np.bincount(of_rank, blocking_ns)[of_rank]

    # Both ends of a message may wait, as in a pipeline's bubble. Some message like it does not.
    messages = np.flatnonzero(spans["part"] == Part.MESSAGE)
    if len(messages):
        alike = number_distinct(*(spans[key][messages] for key in ("step", "group", "bytes")))
        collective[messages] = collective.max() + 1 + alike

    least_ns = np.full(collective.max() + 1, np.inf)
    np.minimum.at(least_ns, collective, of_rank_ns)
    return np.asarray(np.rint(least_ns[collective] * (blocking_ns / of_rank_ns.clip(min=1))))
