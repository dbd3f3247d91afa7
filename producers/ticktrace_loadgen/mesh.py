"""How a simulated job's ranks are divided among tensor, pipeline and data parallelism."""

import json

import numpy as np

from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array

WORLD = '{"group":"world","ranks":null}'
_MAX_TENSOR_RANKS = 8


class Mesh:
    """A device mesh of stages, replicas and tensor ranks, with its groups named as in PyTorch.

    Each kind of group is an array by rank, of the number in `texts` of its column `group`.
    """

    def __init__(self, ranks: int, texts: StringTable) -> None:
        self.stages = 2 if ranks % 2 == 0 and ranks >= 4 else 1
        self.tensor_ranks = _tensor_ranks(ranks // self.stages)
        self._grid = np.arange(ranks).reshape(self.stages, -1, self.tensor_ranks)
        self._texts = texts
        self._group_count = 0

        pipelines = self._numbered_groups(axis=0)
        self.activation_groups = self._directions(pipelines, sender=0, receiver=-1)
        self.gradient_groups = self._directions(pipelines, sender=-1, receiver=0)
        self.data_groups = self._groups("dp", self._numbered_groups(axis=1))
        self.tensor_groups = self._groups("tp", self._numbered_groups(axis=2))

    def _numbered_groups(self, axis: int) -> dict[int, list[int]]:
        """The members of each group along a dimension, by the number that PyTorch gives it."""
        members = np.moveaxis(self._grid, axis, -1).reshape(-1, self._grid.shape[axis])
        groups = dict(enumerate(members.tolist(), self._group_count + 1))
        self._group_count += len(groups)
        return groups

    def _groups(self, dimension: str, groups: dict[int, list[int]]) -> Array:
        by_rank = np.zeros(self._grid.size, np.uint32)
        for number, members in groups.items():
            listed = members if len(members) < self._grid.size else None
            by_rank[members] = self._text(f"mesh_{dimension} {number}", dimension, listed)
        return by_rank

    def _directions(self, pipelines: dict[int, list[int]], sender: int, receiver: int) -> Array:
        """The messages from one stage to another, which are a group in each pipeline."""
        by_rank = np.zeros(self._grid.size, np.uint32)
        for number, members in pipelines.items():
            name = f"mesh_pp {number} {members[sender]}>{members[receiver]}"
            by_rank[members] = self._text(name, "pp", members)
        return by_rank

    def _text(self, name: str, dimension: str, members: list[int] | None) -> int:
        group = {"group": name, "mesh_dim": dimension, "ranks": members}
        return self._texts(json.dumps(group, separators=(",", ":")))


def _tensor_ranks(stage_ranks: int) -> int:
    """The largest tensor group that divides a stage into two replicas or more."""
    sizes = range(2, min(_MAX_TENSOR_RANKS, stage_ranks // 2) + 1)
    return max((size for size in sizes if stage_ranks % size == 0), default=1)
