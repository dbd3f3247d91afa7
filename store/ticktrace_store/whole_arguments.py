"""Gives stored collectives their whole `args`: `collectives.whole_arguments`, on whole columns.

The members of a group have the same arguments, and each distinct text is made only once.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, EventFlag

# All that an event's whole arguments depend on.
_PARTS = np.dtype([("args", "i4"), ("group", "i4"), ("seq", "i8"), ("bytes", "i8")])


def restore(events: Columns, args: pa.Array, groups: pa.Array) -> pa.Array:
    """Returns the dictionary column `args`, with what `EventFlag.SHORT_ARGS` leaves out of it.

    `groups` is a dictionary column too, of the events' `group` as a batch has it.
    """
    is_short = (events["flags"] & EventFlag.SHORT_ARGS) > 0
    short = np.flatnonzero(is_short)
    if not len(short):
        return args
    args_codes = np.asarray(args.indices)
    parts = np.empty(len(short), _PARTS)
    parts["args"] = args_codes[short]
    parts["group"] = np.asarray(groups.indices)[short]
    parts["seq"] = events["seq"][short]
    parts["bytes"] = events["bytes"][short]
    distinct_parts, part_codes = _distinct(parts)
    whole_texts = _join(distinct_parts, args.dictionary, groups.dictionary)

    is_kept = np.zeros(len(args.dictionary), bool)
    is_kept[args_codes[~is_short]] = True
    kept_texts = args.dictionary.filter(is_kept)
    codes = (np.cumsum(is_kept, dtype=np.int32) - 1).take(args_codes)
    codes[short] = part_codes + len(kept_texts)
    texts = pa.concat_arrays([kept_texts, whole_texts])
    return pa.DictionaryArray.from_arrays(codes, texts, safe=False)


def _distinct(parts: Array) -> tuple[Array, Array]:
    """Returns the distinct rows of _PARTS, and each row's position among them."""
    row_type = pa.binary(_PARTS.itemsize)
    buffers = [None, pa.py_buffer(parts.view(np.uint8))]
    coded = pa.Array.from_buffers(row_type, len(parts), buffers).dictionary_encode()
    _, row_bytes = coded.dictionary.buffers()
    return np.frombuffer(row_bytes, _PARTS, len(coded.dictionary)), np.asarray(coded.indices)


def _join(parts: Array, short_args: pa.Array, groups: pa.Array) -> pa.Array:
    """Makes the JSON object of each row of _PARTS."""
    members = [
        ("", _without_braces(groups).take(parts["group"])),
        ('"seq":', _digits(parts["seq"])),
        ('"bytes":', _digits(parts["bytes"])),
        ("", _without_braces(short_args).take(parts["args"])),
    ]
    columns = []
    follows_another = np.zeros(len(parts), bool)
    for key, texts in members:
        is_present = np.asarray(pc.binary_length(texts)) > 0
        prefixes = pa.array(["", key, f",{key}"])
        columns += [prefixes.take(np.where(is_present, 1 + follows_another, 0)), texts]
        follows_another |= is_present
    return pc.binary_join_element_wise("{", *columns, "}", "")


def _without_braces(objects: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(objects, 1, -1)


def _digits(numbers: Array) -> pa.Array:
    """Returns each number as text, which is empty for one that is not known."""
    return pa.array(numbers, mask=numbers < 0).cast(pa.string()).fill_null("")
