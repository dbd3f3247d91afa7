"""The groups that ranks communicate in, and which ranks that makes peers."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import coded, greatest_by
from ticktrace_schemas.rows import Array, groups

MOST_GROUPS = 100_000
_TEXT = r'"(?:[^"\\]|\\.)*"'
_NAME = rf'"(?:group|Process Group Name)":\s*(?P<found>{_TEXT}|[^,}}]*)'
_MEMBERS = rf'"(?:ranks|Process Group Ranks)":\s*(?P<found>\[[^\]]*\]|null|{_TEXT})'
_ACROSS_STAGES = re.compile(r"(?<![a-z])pp(?![a-z])|pipe|embed", re.IGNORECASE)
_LEAST_TRAFFIC = 0.01  # of a rank's busiest group: less is a loss or a norm, which all ranks share


@dataclass
class CommunicationGroup:
    name: str
    members: str  # as JSON: a list, "null" for every rank, or nothing where it is not known
    finished: dict[int, int] = field(default_factory=dict)  # by rank: its last sequence number
    is_direct: bool = False  # It carries messages, not collectives.
    steps: int = 0  # that it was used in
    traffic: float = 0  # bytes, for each of its ranks


class CommunicationGroups:
    def __init__(self) -> None:
        self.all: list[CommunicationGroup] = []
        self._numbers: dict[tuple[str, str], int] = {}

    def read(self, args: pa.ChunkedArray) -> tuple[Array, Array, Array]:
        """Each collective's group, sequence number and bytes, or -1."""
        codes, texts = coded(args)
        (name, names), (members, lists) = (coded(_find(texts, p, "")) for p in (_NAME, _MEMBERS))
        pairs, places = np.unique(np.stack([name, members]), axis=1, return_inverse=True)
        keys = zip(names.take(pairs[0]).to_pylist(), lists.take(pairs[1]).to_pylist(), strict=True)
        group = np.array([self._number(*key) for key in keys], np.int32)[places.ravel()]
        seq, size = (
            np.asarray(_find(texts, rf'"{key}":\s*(?P<found>\d{{1,18}})', "-1").cast(pa.int64()))
            for key in ("seq", "bytes")
        )
        return group[codes], seq[codes], size[codes]

    def of_open_span(self, rank: int, args: str) -> tuple[int, int]:
        """Its group and sequence number. A long list of members is cut from an open span."""
        name, members = (m[1] if (m := re.search(p, args)) else "" for p in (_NAME, _MEMBERS))
        seq = int(match[1]) if (match := re.search(r'"seq":\s*(\d{1,18})', args)) else -1
        known = (n for (text, _), n in self._numbers.items() if text == name and not members)
        own = next((n for n in known if rank in self.all[n].finished), None)
        return self._number(name, members) if own is None else own, seq

    def note_finished(self, spans: Array) -> None:
        for group, own in self._each(spans):
            for rank, seq in greatest_by(own["rank"], own["seq"]).items():
                group.finished[rank] = max(seq, group.finished.get(rank, -1))

    def note_use(self, spans: Array, is_message: Array) -> None:
        """Takes all the collectives and messages of some steps, once."""
        for group, own in self._each(spans):
            group.steps += len(np.unique(own["step"]))
            group.traffic += np.maximum(own["bytes"], 0).sum() / len(np.unique(own["rank"]))
        for number in np.setdiff1d(spans["group"], np.r_[-1, spans["group"][~is_message]]).tolist():
            self.all[number].is_direct = True

    def peers(self, ranks: Array) -> list[Array]:
        """The places in `ranks` of each set that does the same work: all, or a pipeline's stage."""
        most_steps = max((group.steps for group in self.all), default=0)
        used = [group for group in self.all if 0 < group.steps >= most_steps / 4]
        busiest: dict[int, float] = {}
        for group in used:
            busiest |= {r: max(group.traffic, busiest.get(r, 0)) for r in group.finished}
        joining = [
            group
            for group in used
            if not group.is_direct
            and not _ACROSS_STAGES.search(group.name)
            and group.traffic >= _LEAST_TRAFFIC * min(busiest[rank] for rank in group.finished)
        ]
        if not any(busiest.values()):
            joining = [group for group in joining if len(group.finished) < len(busiest)] or joining
        sets = np.where(np.isin(ranks, list(busiest)), np.arange(len(ranks)), -1)
        for group in joining:
            if len(joined := sets[np.isin(ranks, list(group.finished))]):
                sets[np.isin(sets, joined)] = joined.min()
        return list(groups(sets).values())

    def _each(self, spans: Array) -> Iterator[tuple[CommunicationGroup, Array]]:
        for number, at in groups(spans["group"]).items():
            if number >= 0:
                yield self.all[number], spans.take(at)

    def _number(self, name: str, members: str) -> int:
        if (name, members) not in self._numbers and len(self.all) < MOST_GROUPS:
            self._numbers[name, members] = len(self.all)
            self.all.append(CommunicationGroup(_unquoted(name), members))
        return self._numbers.get((name, members), -1)


def _find(texts: pa.Array, pattern: str, otherwise: str) -> pa.Array:
    return pc.fill_null(pc.struct_field(pc.extract_regex(texts, pattern), "found"), otherwise)


def _unquoted(name: str) -> str:
    try:
        return str(json.loads(name))
    except (ValueError, RecursionError):
        return name
