"""The groups that ranks communicate in, and which ranks that makes peers."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import dictionary_codes, max_by_key
from ticktrace_analysis.model.parts import Part
from ticktrace_schemas.rows import Array, positions_by_key

_MAX_GROUPS = 100_000
_MIN_TRAFFIC = 0.01  # of a rank's busiest group: less is a loss or a norm, which all ranks share
_ACROSS_STAGES = re.compile(r"(?<![a-z])pp(?![a-z])|pipe|embed", re.IGNORECASE)

# A collective's arguments, as ticktrace and as PyTorch's profiler name them.
_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = rf'"(?:group|Process Group Name)":\s*(?P<value>{_STRING}|[^,}}]*)'
_MEMBERS = rf'"(?:ranks|Process Group Ranks)":\s*(?P<value>\[[^\]]*\]|null|{_STRING})'
_SEQ = r'"seq":\s*(?P<value>\d{1,18})'
_BYTES = r'"bytes":\s*(?P<value>\d{1,18})'


@dataclass
class CommunicationGroup:
    """Ranks that take part in collectives together, and how much they have used the group."""

    name: str
    members: str  # as JSON: a list, "null" for every rank, or nothing where it is not known
    finished: dict[int, int] = field(default_factory=dict)  # by rank: its last sequence number
    is_point_to_point: bool = False
    steps: int = 0  # that it was used in
    bytes_per_rank: float = 0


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
        pairs = np.stack([name_codes, member_codes])
        distinct, pair_index = np.unique(pairs, axis=1, return_inverse=True)
        distinct_names = names.take(distinct[0]).to_pylist()
        distinct_members = members.take(distinct[1]).to_pylist()
        ids = np.array(list(map(self._id_of, distinct_names, distinct_members)), np.int32)

        seqs = np.asarray(_extract(texts, _SEQ, "-1").cast(pa.int64()))
        sizes = np.asarray(_extract(texts, _BYTES, "-1").cast(pa.int64()))
        return ids[pair_index.ravel()][rows], seqs[rows], sizes[rows]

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

    def peers(self, ranks: Array) -> list[Array]:
        """The sets that do the same work, as indexes into `ranks`: all, or each stage."""
        max_steps = max((group.steps for group in self.all), default=0)
        regular = [group for group in self.all if group.steps and group.steps >= max_steps / 4]
        max_bytes: dict[int, float] = {}  # by rank: those of its busiest group
        for group in regular:
            for rank in group.finished:
                max_bytes[rank] = max(group.bytes_per_rank, max_bytes.get(rank, 0))

        within_stage = [group for group in regular if _is_within_stage(group, max_bytes)]
        if not any(max_bytes.values()):  # Without sizes, the whole world is taken for a loss's.
            smaller = [group for group in within_stage if len(group.finished) < len(max_bytes)]
            within_stage = smaller or within_stage

        # Each rank that communicates begins as a set of its own, and each group merges sets.
        set_ids = np.where(np.isin(ranks, list(max_bytes)), np.arange(len(ranks)), -1)
        for group in within_stage:
            merged = set_ids[np.isin(ranks, list(group.finished))]
            if len(merged):
                set_ids[np.isin(set_ids, merged)] = merged.min()
        return list(positions_by_key(set_ids).values())

    def _by_group(self, spans: Array) -> Iterator[tuple[CommunicationGroup, Array]]:
        for group_id, indexes in positions_by_key(spans["group"]).items():
            if group_id >= 0:
                yield self.all[group_id], spans.take(indexes)

    def _id_of(self, name: str, members: str) -> int:
        if (name, members) not in self._ids and len(self.all) < _MAX_GROUPS:
            self._ids[name, members] = len(self.all)
            self.all.append(CommunicationGroup(_unquoted(name), members))
        return self._ids.get((name, members), -1)


def _is_within_stage(group: CommunicationGroup, max_bytes: dict[int, float]) -> bool:
    if group.is_point_to_point or _ACROSS_STAGES.search(group.name):
        return False
    return group.bytes_per_rank >= _MIN_TRAFFIC * min(max_bytes[rank] for rank in group.finished)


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
