"""How much each group moves in each step, and how fast.

A *flow* is the calls of one operation in one group whose sizes are within a factor of two.
"""

from enum import IntEnum

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, distinct, number_distinct, run_starts
from ticktrace_analysis.model.matching import MatchedCalls
from ticktrace_analysis.model.parts import Trait
from ticktrace_schemas.rows import Array, concat_rows

# `bus_bytes` are what a link carries. `busy_ns` is the time that takes, and `transfer_ns` how much
# of it blocks the step.
SAMPLE = np.dtype(
    [("place", "i8"), ("flow", "i4")]
    + [(name, "f4") for name in ("bus_bytes", "busy_ns", "transfer_ns")]
)
# `bytes` is the size of the first call. `best_ns_per_byte` is over `_STEPS_OF_PACE` or more.
FLOW = np.dtype(
    [("key", "i8"), ("group", "i4"), ("operation", "u1"), ("size_class", "u1"), ("bytes", "i8")]
    + [(name, "f8") for name in ("best_ns_per_byte", "steps", "bus_bytes", "busy_ns")]
)
_MAX_BLOCKS = 64
_STEPS_OF_PACE = 10


class Operation(IntEnum):
    """The kinds of communication that differ in how much of their size crosses a link."""

    ALL_REDUCE = 0
    REDUCE_SCATTER = 1
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    SEND = 4
    OTHER = 5  # such as a broadcast


class Traffic:
    """A `SAMPLE` for each flow in each step that is kept, and a `FLOW` for each flow ever seen."""

    def __init__(self) -> None:
        self.flows = np.zeros(0, FLOW)
        self._blocks = [np.zeros(0, SAMPLE)]

    def add(self, matched: MatchedCalls) -> None:
        """Takes the calls of steps that follow those it has."""
        calls = matched.calls
        if not len(calls):
            return
        call_of_id = np.zeros(matched.ids.max() + 1, np.intp)
        call_of_id[matched.ids] = np.arange(len(calls))
        is_measured = _is_measured(matched, call_of_id)
        if not is_measured.any():
            return
        chosen = call_of_id[is_measured]
        counts = np.bincount(matched.ids)[is_measured]
        sizes = np.bincount(matched.ids, calls["bytes"])[is_measured] / counts
        operations = _operations(calls["traits"][chosen])
        # Of messages that are alike, each has two ends.
        repeats = np.where(operations == Operation.SEND, counts / 2, 1)
        blocking_ns = np.where(_only_sends(matched), INT64_MAX, calls["blocking_ns"])
        busy_ns = matched.least(_busy_ns(matched))[is_measured] * repeats
        transfer_ns = matched.least(blocking_ns)[is_measured] * repeats
        groups = calls["group"][chosen]
        places = matched.places[chosen]
        is_async = calls["traits"][chosen] & Trait.ASYNC > 0
        is_bucket = is_async & (operations == Operation.ALL_REDUCE)
        if is_bucket.any():
            queues = number_distinct(places[is_bucket], groups[is_bucket])
            transfer_ns[is_bucket] = _shared(transfer_ns[is_bucket], busy_ns[is_bucket], queues)
        columns = {
            "bus_bytes": sizes * _bus_factors(operations, counts) * repeats,
            "busy_ns": busy_ns,
            "transfer_ns": transfer_ns,
        }
        flows = self._flows_of(groups, operations, sizes)
        sample_of_id = number_distinct(places, flows)
        samples = np.zeros(sample_of_id.max() + 1, SAMPLE)
        samples["place"][sample_of_id] = places
        samples["flow"][sample_of_id] = flows
        for name, values in columns.items():
            samples[name] = np.bincount(sample_of_id, values)
        self._blocks.append(samples)
        self._note_pace(samples)

    def forget_before(self, place: int) -> None:
        """Lets go of the samples of earlier steps, now or soon."""
        if len(self._blocks) > _MAX_BLOCKS or len(self._blocks[-1]) > len(self._blocks[0]) // 2:
            samples = concat_rows(self._blocks)
            self._blocks = [samples[np.searchsorted(samples["place"], place) :]]

    def during(self, places: Array) -> tuple[Array, Array]:
        """The samples of these rising steps, and the index of each one's step among them."""
        self._blocks = [concat_rows(self._blocks)]
        (samples,) = self._blocks
        index = np.searchsorted(places, samples["place"])
        is_chosen = np.append(places, -1)[index] == samples["place"]
        return samples[is_chosen], index[is_chosen]

    def _flows_of(self, groups: Array, operations: Array, sizes: Array) -> Array:
        """The index in `flows` for each collective. It adds those that are new."""
        size_classes = np.frexp(sizes)[1]
        keys = groups.astype(np.int64) << 16 | operations.astype(np.int64) << 8 | size_classes
        new = np.flatnonzero(~np.isin(keys, self.flows["key"]))
        if len(new):
            new = new[np.unique(keys[new], return_index=True)[1]]
            added = np.zeros(len(new), FLOW)
            added["key"] = keys[new]
            added["group"] = groups[new]
            added["operation"] = operations[new]
            added["size_class"] = size_classes[new]
            added["bytes"] = sizes[new]
            added["best_ns_per_byte"] = np.inf
            self.flows = concat_rows([self.flows, added])
        order = np.argsort(self.flows["key"])
        return np.asarray(order[np.searchsorted(self.flows["key"], keys, sorter=order)])

    def _note_pace(self, samples: Array) -> None:
        """Sums up each flow's steps, and begins anew whenever it has enough for a pace."""
        flows = self.flows
        places, step = distinct(samples["place"])
        bounds = np.searchsorted(step, np.arange(_STEPS_OF_PACE, len(places), _STEPS_OF_PACE))
        for block in np.split(samples, bounds):
            flows["steps"] += np.bincount(block["flow"], minlength=len(flows))
            for name in ("bus_bytes", "busy_ns"):
                flows[name] += np.bincount(block["flow"], block[name], len(flows))
            full = np.flatnonzero((flows["steps"] >= _STEPS_OF_PACE) & (flows["busy_ns"] > 0))
            pace = flows["busy_ns"][full] / flows["bus_bytes"][full]
            flows["best_ns_per_byte"][full] = np.minimum(flows["best_ns_per_byte"][full], pace)
            for name in ("steps", "bus_bytes", "busy_ns"):
                flows[name][full] = 0


def _is_measured(matched: MatchedCalls, call_of_id: Array) -> Array:
    """By id, whether it has a size, several members, and spans that end when it is done."""
    traits = matched.calls["traits"][call_of_id]
    is_known = matched.is_matched[call_of_id] & (matched.calls["bytes"][call_of_id] > 0)
    # On a device, such a span lasts until the job asks for the result, however early it was ready.
    is_open_ended = traits & (Trait.ASYNC | Trait.ON_DEVICE) == Trait.ASYNC | Trait.ON_DEVICE
    is_open_ended &= matched.transfer_ns[call_of_id] == 0
    has_peers = np.bincount(matched.ids) > 1
    has_peers &= np.bincount(matched.ids, ~_only_sends(matched)) > 0
    return np.asarray(is_known & has_peers & ~is_open_ended & (traits & Trait.WAIT == 0))


def _busy_ns(matched: MatchedCalls) -> Array:
    """Each call's length, without the time for which it queued behind another of its group."""
    calls = matched.calls
    busy_ns = np.where(_only_sends(matched), INT64_MAX, calls["duration_ns"])
    queued = np.flatnonzero((calls["traits"] & Trait.ASYNC > 0) & ~matched.is_message)
    if not len(queued):
        return busy_ns
    queue = number_distinct(matched.row[queued], calls["group"][queued])
    order = np.argsort(queue, kind="stable")
    queued = queued[order]
    starts_ns = calls["offset_ns"][queued]
    ends_ns = starts_ns + busy_ns[queued]
    free_ns = np.where(run_starts(queue[order]), starts_ns, np.roll(ends_ns, 1))
    busy_ns[queued] = (ends_ns - np.maximum(starts_ns, free_ns)).clip(min=0)
    return busy_ns


def _shared(transfer_ns: Array, busy_ns: Array, queues: Array) -> Array:
    """Divides each queue's blocking among its calls, by their lengths.

    The wait for all of a step's gradient buckets is recorded on the last, however small that is.
    """
    per_busy_ns = np.bincount(queues, transfer_ns) / np.bincount(queues, busy_ns).clip(min=1)
    return np.asarray(busy_ns * per_busy_ns[queues])


def _only_sends(matched: MatchedCalls) -> Array:
    """A send may end as soon as its bytes are in a buffer, so it does not show how fast they go."""
    return np.asarray(matched.calls["traits"] & (Trait.SENDS | Trait.RECEIVES) == Trait.SENDS)


def _operations(traits: Array) -> Array:
    def has(bits: int) -> Array:
        return np.asarray(traits & bits == bits)

    first_that_fits = {
        Operation.ALL_TO_ALL: has(Trait.ALL_TO_ALL),
        Operation.SEND: has(Trait.MESSAGE),
        Operation.REDUCE_SCATTER: has(Trait.SCATTERS),
        Operation.ALL_REDUCE: has(Trait.REDUCES | Trait.SYNCHRONISES),
        Operation.ALL_GATHER: has(Trait.SYNCHRONISES),
    }
    return np.select(list(first_that_fits.values()), list(first_that_fits), Operation.OTHER)


def _bus_factors(operations: Array, members: Array) -> Array:
    """What crosses each link for a byte of one rank's input, as nccl-tests count it."""
    of_others = (members - 1) / members
    factors = {
        Operation.ALL_REDUCE: 2 * of_others,
        Operation.REDUCE_SCATTER: of_others,
        Operation.ALL_TO_ALL: of_others,
        Operation.ALL_GATHER: members - 1,
    }
    return np.select([operations == each for each in factors], list(factors.values()), 1)
