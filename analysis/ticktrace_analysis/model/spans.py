"""Spans as a NumPy array, with what each means to diagnosis."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import dictionary_codes, map_texts, numbers
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import ASYNC_ARGUMENT, HCCL_PREFIX, Part, Trait, classify
from ticktrace_schemas.rows import STEP_NS_ARGUMENT, Array, EventFlag

SPAN = np.dtype(
    [
        ("step", "i8"),
        ("start", "i8"),  # Unix ns
        ("end", "i8"),
        ("tid", "i8"),
        ("seq", "i8"),  # of a collective in its group, or -1
        ("bytes", "i8"),  # of a collective, or -1
        ("update_ns", "i8"),  # of an inferred step
        ("rank", "i4"),
        ("group", "i4"),  # a collective's group id, or -1
        ("part", "u1"),
        ("traits", "u2"),
    ]
)
# The columns of the store that `read` needs.
COLUMNS = ["rank", "tid", "category", "name", "start_ns", "duration_ns", "step", "args", "flags"]

_HCCL_GROUP = r"^hcom_[A-Za-z]+_+(\d+)_\d+_\d+$"  # as in hcom_allReduce__GROUP_INDEX_ITERATION
_ALL_TO_ALL = r'"Collective name":\s*"all_?to_?all'  # as PyTorch's profiler has it
_STEP_LENGTH = rf'"{STEP_NS_ARGUMENT}":(?P<ns>\d{{1,18}})[,}}]'


def read(rows: pa.Table, groups: CommunicationGroups) -> Array:
    """A `SPAN` for each of these rows of the store's table, which are all spans."""
    spans = np.zeros(len(rows), SPAN)
    spans["part"], spans["traits"] = _classify_rows(rows).T
    spans["traits"][numbers(rows["flags"]) & EventFlag.RANGE > 0] |= Trait.RANGE
    for column in ("rank", "tid", "step"):
        spans[column] = numbers(rows[column])
    spans["start"] = numbers(rows["start_ns"])
    spans["end"] = spans["start"] + numbers(rows["duration_ns"])
    _widen_updates_to_steps(spans, rows["args"])

    spans["group"] = -1
    collectives = np.flatnonzero(spans["part"] >= Part.COLLECTIVE)
    if len(collectives):
        args = _with_hccl_groups(rows["name"].take(collectives), rows["args"].take(collectives))
        group_ids, seqs, sizes = groups.read(args)
        spans["group"][collectives] = group_ids
        spans["seq"][collectives] = seqs
        spans["bytes"][collectives] = sizes
        spans["traits"][collectives] = _with_argument_traits(spans["traits"][collectives], args)
    return spans


def _classify_rows(rows: pa.Table) -> Array:
    """Each row's part and traits. Each distinct category and name is classified once."""
    category_codes, categories = dictionary_codes(rows["category"])
    name_codes, names = dictionary_codes(rows["name"])
    base = max(len(names), 1)
    pair_codes = category_codes.astype(np.int64) * base + name_codes
    pairs, pair_index = np.unique(pair_codes, return_inverse=True)
    pair_categories = categories.take(pairs // base).to_pylist()
    pair_names = names.take(pairs % base).to_pylist()
    meanings = np.array(list(map(classify, pair_categories, pair_names)), np.uint16)
    return np.asarray(meanings.reshape(-1, 2)[pair_index])


def _with_argument_traits(traits: Array, args: pa.ChunkedArray) -> Array:
    """The traits of collectives, with what their arguments add to their names."""
    codes, texts = dictionary_codes(args)

    def have(pattern: str) -> Array:
        return np.asarray(np.asarray(pc.match_substring_regex(texts, pattern))[codes])

    traits[have(ASYNC_ARGUMENT) & (traits & Trait.WAIT == 0)] |= Trait.ASYNC
    # NCCL has one kernel for sends, receives and all-to-alls.
    directions = Trait.SENDS | Trait.RECEIVES
    is_send_recv = traits & directions == directions
    if is_send_recv.any():
        traits[is_send_recv & have(_ALL_TO_ALL)] ^= directions | Trait.ALL_TO_ALL
    return traits


def _with_hccl_groups(names: pa.ChunkedArray, args: pa.ChunkedArray) -> pa.ChunkedArray:
    """The arguments of collectives. Those of HCCL get the group that is a part of their name."""
    is_hccl = map_texts(names, lambda name: name.startswith(HCCL_PREFIX))
    if not is_hccl.any():
        return args
    from_name = pc.replace_substring_regex(names.cast(pa.string()), _HCCL_GROUP, r'{"group":"\1"}')
    return pc.if_else(is_hccl, from_name, args.cast(pa.string()))


def _widen_updates_to_steps(spans: Array, args: pa.ChunkedArray) -> None:
    """In a trace that marks no steps, the update that ends a step has its length as an argument."""
    updates = np.flatnonzero(spans["part"] == Part.OPTIMIZER)
    if not len(updates):
        return
    matches = pc.extract_regex(args.take(updates).cast(pa.string()), _STEP_LENGTH)
    step_ns = numbers(pc.struct_field(matches, "ns").cast(pa.int64()))
    steps = updates[step_ns >= 0]
    spans["update_ns"][steps] = spans["end"][steps] - spans["start"][steps]
    spans["start"][steps] = spans["end"][steps] - step_ns[step_ns >= 0]
    spans["part"][steps] = Part.STEP
    spans["traits"][steps] |= Trait.INFERRED


def match_collectives(spans: Array) -> Array:
    """Numbers these collectives from 0, so that one has the same number on all its ranks.

    One without a sequence number is known by its step, and its position among its group's there.
    """
    has_seq = spans["seq"] >= 0
    if has_seq.all():
        return number_distinct(spans["group"], spans["seq"])
    index = np.where(has_seq, spans["seq"], _positions_in_step(spans))
    step = np.where(has_seq, -2, spans["step"])  # -2 is no step, and not -1 either
    return number_distinct(spans["group"], step, index)


def number_distinct(*columns: Array) -> Array:
    """Numbers rows from 0, in order, so that those with equal values have the same number."""
    order = np.lexsort(columns[::-1])
    is_new = _differs_from_previous(*(column[order] for column in columns))
    ids = np.zeros(len(order), np.int64)
    ids[order] = np.cumsum(is_new) - 1
    return ids


def _positions_in_step(spans: Array) -> Array:
    """For each span, how many of the same rank, step and group start before it."""
    order = np.lexsort((spans["start"], spans["group"], spans["step"], spans["rank"]))
    keys = (spans[column][order] for column in ("rank", "step", "group"))
    is_first = _differs_from_previous(*keys)
    indexes = np.arange(len(spans))
    positions = np.zeros(len(spans), np.int64)
    positions[order] = indexes - np.maximum.accumulate(np.where(is_first, indexes, 0))
    return positions


def _differs_from_previous(*columns: Array) -> Array:
    differs = np.ones(len(columns[0]), bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return differs
