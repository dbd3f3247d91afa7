"""The groups that ranks communicate in, how far each rank has come in them, and their traffic."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from ticktrace_analysis.model import group_roles
from ticktrace_analysis.model.arrays import distinct, number_distinct
from ticktrace_analysis.model.group_roles import GroupRole, GroupUse, role_in_name
from ticktrace_analysis.model.parts import Trait
from ticktrace_schemas import collectives
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable

_MAX_GROUPS = 100_000
_DIRECTION = re.compile(r" \d+>\d+$")  # Messages have a group for each sender and receiver.
_RANK_BITS = 32
_MAX_PARSED_CHARACTERS = 20_000_000
# What is added up for each group, before the fields of `GroupUse`.
_SUMS = _STEPS, _BYTES, _COLLECTIVES = range(3)


class _Members:
    """Each rank that has finished a call in a group. Its arrays are by group, and then by rank."""

    def __init__(self) -> None:
        self.keys = np.zeros(0, np.int64)  # of the group and the rank
        self.seqs = np.zeros(0, np.int64)  # of the last call that it has finished
        self.directions = np.zeros(0, np.uint16)  # the `Trait`s of its messages in a forward pass

    def add(self, groups: Array, ranks: Array, seqs: Array) -> Array:
        """Takes finished calls, and returns the position of each one's member."""
        keys = groups.astype(np.int64) << _RANK_BITS | ranks
        positions = np.searchsorted(self.keys, keys)
        is_new = np.append(self.keys, -1).take(positions) != keys
        if is_new.any():
            new_keys = np.unique(keys[is_new])
            places = np.searchsorted(self.keys, new_keys)
            self.keys = np.insert(self.keys, places, new_keys)
            self.seqs = np.insert(self.seqs, places, -1)
            self.directions = np.insert(self.directions, places, 0)
            positions = np.searchsorted(self.keys, keys)
        np.maximum.at(self.seqs, positions, seqs)
        return np.asarray(positions)

    def of(self, group_id: int) -> tuple[Array, slice]:
        """A group's ranks, and their positions."""
        bounds = self.keys.searchsorted([group_id << _RANK_BITS, (group_id + 1) << _RANK_BITS])
        positions = slice(*bounds.tolist())
        return self.keys[positions] - (group_id << _RANK_BITS), positions


@dataclass(eq=False)
class CommunicationGroup:
    """Ranks that take part in collectives together, and how much they have used the group."""

    id: int
    name: str
    members: str  # as JSON: a list, "null" for every rank, or nothing where it is not known
    mesh_dim: str  # its name in a device mesh
    _groups: "CommunicationGroups" = field(repr=False)

    @cached_property
    def base_name(self) -> str:
        """Its name; or for the messages from one rank to another, that of the group they are in."""
        return _DIRECTION.sub("", self.name)

    @property
    def named_role(self) -> GroupRole | None:
        """The role that the device mesh or its name gives it."""
        return role_in_name(self.mesh_dim) or role_in_name(self.name)

    @property
    def finished(self) -> dict[int, int]:
        """By rank, the number of the last call that it has finished."""
        return self._groups.finished(self.id)

    @property
    def steps(self) -> int:
        """In how many of the steps that were looked at it was used."""
        return int(self._groups.sums[self.id, _STEPS])

    @property
    def bytes_per_rank(self) -> float:
        """What each member has sent in those steps."""
        return float(self._groups.sums[self.id, _BYTES]) / max(len(self.finished), 1)

    @property
    def is_point_to_point(self) -> bool:
        """Whether it has had nothing but messages."""
        return bool(self.steps and not self._groups.sums[self.id, _COLLECTIVES])

    @property
    def use(self) -> GroupUse:
        """Its traffic in those steps."""
        return GroupUse(*self._groups.sums[self.id, len(_SUMS) :].tolist())

    def ranks_in_forward(self, direction: int) -> set[int]:
        """The ranks that have had a message with this `Trait` inside a forward pass."""
        ranks, positions = self._groups.members.of(self.id)
        return set(ranks[self._groups.members.directions[positions] & direction > 0].tolist())


class CommunicationGroups:
    """All groups of an attempt. A group's id is its index in `all`; -1 is no group."""

    def __init__(self) -> None:
        self.all: list[CommunicationGroup] = []
        self.members = _Members()
        self.sums = np.zeros((0, len(_SUMS) + len(fields(GroupUse))))  # by id
        self._ids: dict[tuple[str, str], int] = {}  # by name and members
        self._ids_by_text: dict[str, int] = {}
        self._by_name: dict[str, list[CommunicationGroup]] = defaultdict(list)
        self._finished: dict[int, dict[int, int]] = {}  # by id, as far as it has been asked for
        # By its arguments. A hung job's ranks have the same calls at every look.
        self._parsed: dict[str, collectives.Collective] = {}
        self._parsed_characters = 0

    def id_of(self, text: str) -> int:
        """The id of the group that a batch has under this text."""
        group_id = self._ids_by_text.get(text)
        if group_id is None:
            group_id = self._add(collectives.parse_group(text))
            if group_id >= 0 and len(self._ids_by_text) < 2 * _MAX_GROUPS:
                self._ids_by_text[text] = group_id
        return group_id

    def of_open_span(self, rank: int, args: str) -> tuple[int, int]:
        """The group id and the sequence number of a collective that a rank has open, or -1."""
        text, seq, _ = self._parsed.get(args) or self._parse(args)
        if '"ranks":' not in text:  # A long list is cut from an open span.
            for group in self._by_name.get(collectives.group_name(text), ()):
                if rank in group.finished:
                    return group.id, seq
        return self.id_of(text), seq

    def finished(self, group_id: int) -> dict[int, int]:
        """`CommunicationGroup.finished`."""
        if group_id not in self._finished:
            ranks, positions = self.members.of(group_id)
            seqs = self.members.seqs[positions].tolist()
            self._finished[group_id] = dict(zip(ranks.tolist(), seqs, strict=True))
        return self._finished[group_id]

    def note_finished(self, calls: SparseTable, ranks: Array) -> None:
        """Takes finished collectives and messages, to know how far each rank has come."""
        known = np.flatnonzero(calls["group"] >= 0)
        if not len(known):
            return
        positions = self.members.add(calls["group"][known], ranks[known], calls["seq"][known])
        traits = calls["traits"][known]
        directed = np.flatnonzero((traits & Trait.IN_FORWARD > 0) & (traits & Trait.MESSAGE > 0))
        np.bitwise_or.at(self.members.directions, positions[directed], traits[directed])
        self._finished = {}

    def note_use(self, calls: SparseTable, steps: Array) -> None:
        """Takes all the collectives and messages of some steps, once, with the step of each."""
        is_counted = (calls["group"] >= 0) & (calls["traits"] & Trait.WAIT == 0)
        calls = calls.where(is_counted)
        if not len(calls):
            return
        ids, index = distinct(calls["group"])
        uses = number_distinct(index, steps[is_counted])
        group_of_use = np.zeros(uses.max() + 1, np.intp)
        group_of_use[uses] = index
        weights = (
            calls["bytes"].clip(min=0),
            calls["traits"] & Trait.MESSAGE == 0,
            *group_roles.traffic(calls["traits"], calls["bytes"]),
        )
        sums = [np.bincount(group_of_use), *(np.bincount(index, each) for each in weights)]
        self.sums[ids] += np.array(sums).T

    def _parse(self, args: str) -> collectives.Collective:
        if self._parsed_characters > _MAX_PARSED_CHARACTERS:
            self._parsed = {}
            self._parsed_characters = 0
        self._parsed_characters += len(args)
        return self._parsed.setdefault(args, collectives.parse_arguments(args))

    def _add(self, group: collectives.Group) -> int:
        name, members, mesh_dim = group
        group_id = self._ids.get((name, members))
        if group_id is None:
            if len(self.all) >= _MAX_GROUPS:
                return -1
            group_id = self._ids[name, members] = len(self.all)
            self.all.append(CommunicationGroup(group_id, name, members, mesh_dim, self))
            self._by_name[name].append(self.all[-1])
            if group_id == len(self.sums):
                self.sums = np.pad(self.sums, ((0, max(group_id, 8)), (0, 0)))
        self.all[group_id].mesh_dim = mesh_dim or self.all[group_id].mesh_dim
        return group_id
