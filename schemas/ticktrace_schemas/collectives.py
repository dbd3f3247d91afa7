"""A collective's `group`, `seq` and `bytes`: columns in a batch, and arguments to its users.

The column `group` is a string of the batch, so a group's members travel once in each. That string
is a JSON object, such as `{"group":"tensor","ranks":[0,1]}`. It is empty for any other event.

The shipper fills the columns, and sets `EventFlag.SHORT_ARGS` where `args` has only the rest.
Imported files and the records of earlier releases have it all in `args`, for `with_columns`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.rows import Array, EventKind

UNKNOWN = -1  # as a `seq` or a size
_CATEGORIES = frozenset(("collective", "communication", "wait"))
_PROFILER_KEY = '"Process Group Name"'
_ABSENT = msgspec.Raw()
_MAX_NUMBER = (1 << 63) - 1


class _Arguments(msgspec.Struct):
    """A collective's arguments, as ticktrace and as PyTorch's profiler name them."""

    group: msgspec.Raw = _ABSENT
    ranks: msgspec.Raw = _ABSENT
    mesh_dim: msgspec.Raw = _ABSENT
    seq: Any = None
    bytes: Any = None
    profiler_group: msgspec.Raw = msgspec.field(default=_ABSENT, name="Process Group Name")
    profiler_ranks: msgspec.Raw = msgspec.field(default=_ABSENT, name="Process Group Ranks")


_decode_arguments = msgspec.json.Decoder(_Arguments).decode


class Collective(NamedTuple):
    """The values of one event's columns."""

    group: str
    seq: int
    bytes: int


class Group(NamedTuple):
    """What the column `group` says."""

    name: str
    members: str  # as JSON: a list, "null" for every rank, or nothing where it is not known
    mesh_dim: str  # its name in a device mesh


def parse_arguments(args: str) -> Collective:
    """Reads the columns from a collective's whole arguments. Any JSON will do."""
    found = _arguments(args)
    members = {
        b'"group":': found.group or found.profiler_group,
        b'"mesh_dim":': found.mesh_dim,
        b'"ranks":': found.ranks or found.profiler_ranks,
    }
    group = b",".join(key + bytes(value) for key, value in members.items() if value)
    return Collective(f"{{{group.decode()}}}", _number(found.seq), _number(found.bytes))


def parse_group(text: str) -> Group:
    """Reads a value of the column `group`."""
    found = _arguments(text)
    return Group(_as_text(found.group), bytes(found.ranks).decode(), _as_text(found.mesh_dim))


@lru_cache(maxsize=1 << 16)
def group_name(text: str) -> str:
    """The name in a value of the column `group`."""
    return parse_group(text).name


@lru_cache(maxsize=1024)
def without_members(text: str) -> str:
    """A value of the column `group`, with its name alone."""
    return msgspec.json.encode({"group": group_name(text)}).decode()


def whole_arguments(short_args: str, collective: Collective) -> str:
    """The arguments of an event that has `EventFlag.SHORT_ARGS`, as its user gave them."""
    group, seq, size = collective
    members = (
        group[1:-1],
        f'"seq":{seq}' if seq >= 0 else "",
        f'"bytes":{size}' if size >= 0 else "",
        short_args[1:-1],
    )
    return f"{{{','.join(filter(None, members))}}}"


def with_columns(batch: Batch) -> Batch:
    """Fills the columns of the collectives that lack them, from their `args`, which stay whole."""
    untyped = _untyped_collectives(batch)
    if not len(untyped):
        return batch
    args_numbers, of_event = np.unique(batch.events["args"][untyped], return_inverse=True)
    parsed = [parse_arguments(batch.strings[number]) for number in args_numbers.tolist()]
    groups = StringTable([])
    values = np.array([(len(batch.strings) + groups(group), *rest) for group, *rest in parsed])
    columns = {name: batch.events[name].copy() for name in Collective._fields}
    for column, by_args in zip(columns.values(), values.T, strict=True):
        column[untyped] = by_args[of_event]
    events = batch.events.replace(**columns)
    return replace(batch, strings=batch.strings + groups.table(), events=events)


def _untyped_collectives(batch: Batch) -> Array:
    """The positions of the spans without a `group` whose category or arguments make them one."""
    events = batch.events
    spans = np.flatnonzero(
        (events["kind"] == EventKind.SPAN) & (events["group"] == 0) & (events["args"] > 0)
    )
    has_category = _is_text(batch, events["category"][spans], _CATEGORIES.__contains__)
    is_of_profiler = _is_text(batch, events["args"][spans], lambda args: _PROFILER_KEY in args)
    return np.asarray(spans[has_category | is_of_profiler])


def _is_text(batch: Batch, numbers: Array, matches: Callable[[str], bool]) -> Array:
    """Whether each of these strings matches. Each distinct one is asked about once."""
    answers = np.zeros(len(batch.strings), bool)
    answers[numbers] = True
    used = np.flatnonzero(answers)
    answers[used] = list(map(matches, map(batch.strings.__getitem__, used.tolist())))
    return np.asarray(answers[numbers])


def _arguments(text: str) -> _Arguments:
    try:
        return _decode_arguments(text)
    except (msgspec.DecodeError, RecursionError):
        return _Arguments()


def _number(value: object) -> int:
    return value if type(value) is int and 0 <= value <= _MAX_NUMBER else UNKNOWN


def _as_text(value: msgspec.Raw) -> str:
    """A JSON string's text. Any other value stays as it was written."""
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return bytes(value).decode()
