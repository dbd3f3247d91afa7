"""The groups that ranks communicate in."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import dictionary_codes, max_by_key
from ticktrace_analysis.model.group_roles import GroupRole, GroupUse, role_in_name
from ticktrace_analysis.model.parts import Part
from ticktrace_schemas.rows import Array, positions_by_key

_MAX_GROUPS = 100_000
_DIRECTION = re.compile(r" \d+>\d+$")  # Messages have a group for each sender and receiver.

# A collective's arguments, as ticktrace and as PyTorch's profiler name them.
_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = rf'"(?:group|Process Group Name)":\s*(?P<value>{_STRING}|[^,}}]*)'
_MEMBERS = rf'"(?:ranks|Process Group Ranks)":\s*(?P<value>\[[^\]]*\]|null|{_STRING})'
_MESH_DIM = r'"mesh_dim":\s*"(?P<value>[^"]*)"'
_SEQ = r'"seq":\s*(?P<value>\d{1,18})'
_BYTES = r'"bytes":\s*(?P<value>\d{1,18})'


@dataclass(eq=False)
class CommunicationGroup:
    """Ranks that take part in collectives together, and how much they have used the group."""

    name: str
    members: str  # as JSON: a list, "null" for every rank, or nothing where it is not known
    finished: dict[int, int] = field(default_factory=dict)  # by rank: its last sequence number
    is_point_to_point: bool = False
    steps: int = 0  # that it was used in
    bytes_per_rank: float = 0
    mesh_dim: str = ""  # its name in a device mesh
    use: GroupUse = field(default_factory=GroupUse)

    @cached_property
    def base_name(self) -> str:
        """Its name; or for the messages from one rank to another, that of the group they are in."""
        return _DIRECTION.sub("", self.name)

    @property
    def named_role(self) -> GroupRole | None:
        """The role that the device mesh or its name gives it."""
        return role_in_name(self.mesh_dim) or role_in_name(self.name)


class CommunicationGroups:
    """All groups of an attempt. A group's id is its index in `all`; -1 is no group."""

    def __init__(self) -> None:
        self.all: list[CommunicationGroup] = []
        self._ids: dict[tuple[str, str], int] = {}  # by name and members, as JSON

    def read(self, args: pa.ChunkedArray) -> tuple[Array, Array, Array]:
        """From collectives' arguments: each one's group id, sequence number and bytes, or -1."""
        rows, texts = dictionary_codes(args)
        name_codes, names = dictionary_codes(_extract(texts, _NAME, ""))
        member_codes, members = dictionary_codes(_extract(texts, _MEMBERS, ""))
        pairs = name_codes.astype(np.int64) * len(members) + member_codes
        _, firsts, pair_index = np.unique(pairs, return_index=True, return_inverse=True)
        distinct_names = names.take(name_codes[firsts]).to_pylist()
        distinct_members = members.take(member_codes[firsts]).to_pylist()
        ids = np.array(list(map(self._id_of, distinct_names, distinct_members)), np.int32)
        mesh_dims = _extract(texts.take(firsts), _MESH_DIM, "").to_pylist()
        for group_id, mesh_dim in zip(ids.tolist(), mesh_dims, strict=True):
            if mesh_dim and group_id >= 0:
                self.all[group_id].mesh_dim = mesh_dim

        seqs = np.asarray(_extract(texts, _SEQ, "-1").cast(pa.int64()))
        sizes = np.asarray(_extract(texts, _BYTES, "-1").cast(pa.int64()))
        return ids[pair_index][rows], seqs[rows], sizes[rows]

    def of_open_span(self, rank: int, args: str) -> tuple[int, int]:
        """The group id and the sequence number of a collective that a rank has open, or -1."""
        name = _search(args, _NAME, "")
        members = _search(args, _MEMBERS, "")
        seq = int(_search(args, _SEQ, "-1"))
        if not members:  # A long list is cut from an open span.
            for (known_name, _), group_id in self._ids.items():
                if known_name == name and rank in self.all[group_id].finished:
                    return group_id, seq
        return self._id_of(name, members), seq

    def note_finished(self, spans: Array) -> None:
        """Takes finished collectives and messages, to know how far each rank has come."""
        for group, of_group in self._by_group(spans):
            for rank, seq in max_by_key(of_group["rank"], of_group["seq"]).items():
                group.finished[rank] = max(seq, group.finished.get(rank, -1))

    def note_use(self, spans: Array) -> None:
        """Takes all the collectives and messages of some steps, once."""
        for group, of_group in self._by_group(spans):
            ranks = len(np.unique(of_group["rank"]))
            group.steps += len(np.unique(of_group["step"]))
            group.bytes_per_rank += np.maximum(of_group["bytes"], 0).sum() / ranks
            group.is_point_to_point |= bool((of_group["part"] == Part.MESSAGE).all())
            group.use.add(of_group)

    def _by_group(self, spans: Array) -> Iterator[tuple[CommunicationGroup, Array]]:
        for group_id, indexes in positions_by_key(spans["group"]).items():
            if group_id >= 0:
                yield self.all[group_id], spans.take(indexes)

    def _id_of(self, name: str, members: str) -> int:
        if (name, members) not in self._ids and len(self.all) < _MAX_GROUPS:
            self._ids[name, members] = len(self.all)
            self.all.append(CommunicationGroup(_unquoted(name), members))
        return self._ids.get((name, members), -1)


def _extract(texts: pa.Array, pattern: str, default: str) -> pa.Array:
    return pc.fill_null(pc.struct_field(pc.extract_regex(texts, pattern), "value"), default)


def _search(text: str, pattern: str, default: str) -> str:
    match = re.search(pattern, text)
    return match["value"] if match else default


def _unquoted(name: str) -> str:
    try:
        return str(json.loads(name))
    except (ValueError, RecursionError):
        return name
