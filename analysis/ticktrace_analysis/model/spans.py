"""Spans as a table of numbers, with what each means to diagnosis."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from ticktrace_analysis.model.arrays import distinct, number_distinct, run_starts
from ticktrace_analysis.model.parts import HCCL_PREFIX, Part, Trait, classify
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import STEP_NS_ARGUMENT, Array, EventFlag, layout
from ticktrace_schemas.sparse import SparseTable

# Times are Unix ns. `group` is a collective's id or -1, and its `seq` and `bytes` may be -1 too.
# `update_ns` is of an inferred step. The columns from `stream` on are for `summaries` to fill in.
SPAN = layout(
    i8="index step start end tid seq bytes update_ns",
    i4="rank group stream position cell",
    u2="traits",
    u1="part sample",
)
# Gives the id of a group, by its text in a batch.
GroupIds = Callable[[str], int]

_HCCL_GROUP = re.compile(r"hcom_[A-Za-z]+_+(\d+)_\d+_\d+")  # hcom_allReduce__GROUP_INDEX_ITERATION
_MAX_NS = 1 << 62


class _Arguments(msgspec.Struct):
    """What a span's arguments add to its name. A script may give any value under these names."""

    is_async: Any = msgspec.field(default=False, name="async")
    operation: Any = msgspec.field(default="", name="Collective name")  # of PyTorch's profiler
    step_ns: Any = msgspec.field(default=None, name=STEP_NS_ARGUMENT)


_decode_arguments = msgspec.json.Decoder(_Arguments).decode


def _arguments(args: str) -> _Arguments:
    try:
        return _decode_arguments(args)
    except (msgspec.DecodeError, RecursionError):
        return _Arguments()


def is_async(args: str) -> bool:
    """Whether a collective with these arguments runs beside the job's work."""
    return _arguments(args).is_async is True


def meanings(batch: Batch, positions: Array) -> tuple[Array, Array]:
    """The `Part` and the `Trait` bits that their names give the spans at these positions."""
    categories, category_index = distinct(batch.events["category"].take(positions))
    names, name_index = distinct(batch.events["name"].take(positions))
    pairs, pair_index = distinct(category_index * len(names) + name_index)
    of_category, of_name = np.divmod(pairs, max(len(names), 1))
    text = batch.strings.__getitem__
    texts = map(text, categories[of_category].tolist()), map(text, names[of_name].tolist())
    parts, traits = np.array(list(map(classify, *texts)), np.uint16).reshape(-1, 2).T
    return parts.astype(np.uint8).take(pair_index), traits.take(pair_index)


def read(batch: Batch, positions: Array, group_id: GroupIds) -> SparseTable:
    """A `SPAN` for each of the events at these positions."""
    events = batch.events
    part, traits = meanings(batch, positions)
    traits[events["flags"].take(positions) & EventFlag.RANGE > 0] |= Trait.RANGE
    threads = events["thread"].take(positions)
    start = events["start_ns"].take(positions)
    arrays = {
        "index": events["index"].take(positions),
        "step": events["step"].take(positions),
        "start": start,
        "end": start + events["duration_ns"].take(positions),
        "tid": batch.threads["tid"].copy().take(threads),
        "rank": batch.streams["rank"][batch.threads["stream"]].take(threads),
        "position": positions,
        "part": part,
        "traits": traits,
    }
    arrays |= _collective_columns(batch, positions, arrays, group_id)
    arrays |= _inferred_steps(batch, positions, arrays)
    return SparseTable(SPAN, len(positions), **arrays)


def by_text(batch: Batch, numbers: Array, function: Callable[[str], Any], dtype: type) -> Array:
    """The function's result for each of these strings. It is called once for each number."""
    used, indexes = distinct(numbers)
    results = map(function, map(batch.strings.__getitem__, used.tolist()))
    return np.fromiter(results, dtype, len(used)).take(indexes)


def _collective_columns(
    batch: Batch, positions: Array, arrays: dict[str, Array], group_id: GroupIds
) -> dict[str, Array]:
    """The columns that only communication has. It adds to `traits` what the arguments say."""
    events = batch.events
    columns = {name: np.full(len(positions), -1, SPAN[name]) for name in ("group", "seq", "bytes")}
    calls = np.flatnonzero(arrays["part"] >= Part.COLLECTIVE)
    if not len(calls):
        return columns
    positions = positions.take(calls)
    groups = events["group"].take(positions)
    for name in ("seq", "bytes"):
        columns[name][calls] = np.where(groups > 0, events[name].take(positions), -1)
    columns["group"][calls] = by_text(batch, groups, group_id, np.int32)

    def id_from_name(name: str) -> int:
        return group_id(_hccl_group(name)) if name.startswith(HCCL_PREFIX) else -1

    hccl_ids = by_text(batch, events["name"].take(positions), id_from_name, np.int32)
    columns["group"][calls[hccl_ids >= 0]] = hccl_ids[hccl_ids >= 0]

    traits = arrays["traits"].take(calls)
    added = by_text(batch, events["args"].take(positions), _traits_in_arguments, np.uint16)
    traits[(added & Trait.ASYNC > 0) & (traits & Trait.WAIT == 0)] |= Trait.ASYNC
    # NCCL has one kernel for sends, receives and all-to-alls.
    directions = Trait.SENDS | Trait.RECEIVES
    is_all_to_all = (traits & directions == directions) & (added & Trait.ALL_TO_ALL > 0)
    traits[is_all_to_all] ^= directions | Trait.ALL_TO_ALL
    arrays["traits"][calls] = traits
    return columns


@lru_cache(maxsize=4096)
def _traits_in_arguments(args: str) -> int:
    arguments = _arguments(args)
    traits = Trait.ASYNC if arguments.is_async is True else 0
    if arguments.operation and str(arguments.operation).replace("_", "").startswith("alltoall"):
        traits |= Trait.ALL_TO_ALL
    return traits


@lru_cache(maxsize=4096)
def _hccl_group(name: str) -> str:
    """HCCL's collectives have their group as a part of their name."""
    match = _HCCL_GROUP.fullmatch(name)
    return f'{{"group":"{match[1]}"}}' if match else ""


def _inferred_steps(batch: Batch, positions: Array, arrays: dict[str, Array]) -> dict[str, Array]:
    """In a trace that marks no steps, the update that ends a step has its length as an argument.

    It turns those updates into their steps, and returns the column `update_ns` if there are any.
    """
    updates = np.flatnonzero(arrays["part"] == Part.OPTIMIZER)
    step_ns = by_text(batch, batch.events["args"].take(positions.take(updates)), _step_ns, np.int64)
    steps = updates[step_ns >= 0]
    if not len(steps):
        return {}
    update_ns = np.zeros(len(positions), np.int64)
    update_ns[steps] = arrays["end"][steps] - arrays["start"][steps]
    arrays["start"][steps] = arrays["end"][steps] - step_ns[step_ns >= 0]
    arrays["part"][steps] = Part.STEP
    arrays["traits"][steps] |= Trait.INFERRED
    return {"update_ns": update_ns}


def _step_ns(args: str) -> int:
    step_ns = _arguments(args).step_ns if STEP_NS_ARGUMENT in args else None
    return step_ns if type(step_ns) is int and 0 <= step_ns < _MAX_NS else -1


def match_collectives(group: Array, seq: Array, step: Array, rank: Array) -> Array:
    """Numbers collectives from 0, so that one has the same number on all its ranks.

    One without a sequence number is known by its step, and its position among its group's there.
    So those of each rank's step have to be in the order of their starts.
    """
    has_seq = seq >= 0
    if has_seq.all():
        return number_distinct(group, seq)
    index = np.where(has_seq, seq, _positions_within(number_distinct(rank, step, group)))
    return number_distinct(group, np.where(has_seq, -2, step), index)  # -2 is no step, nor -1


def _positions_within(ids: Array) -> Array:
    """For each row, how many of the same id come before it."""
    order = np.argsort(ids, kind="stable")
    indexes = np.arange(len(ids))
    positions = np.zeros(len(ids), np.int64)
    positions[order] = indexes - np.maximum.accumulate(indexes * run_starts(ids[order]))
    return positions
