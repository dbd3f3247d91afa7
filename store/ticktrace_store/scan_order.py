"""The order in which a scan reads a job's row groups, so that its caller has to hold little."""

import math
from collections import defaultdict
from typing import NamedTuple

from ticktrace_schemas.rows import NO_STEP
from ticktrace_store.extent import Extent
from ticktrace_store.layout import DataFileId

TAIL = DataFileId(partition=-1, number=0)
"""Stands for the rows that are still in the log."""


class ScanPiece(NamedTuple):
    """One row group, or the log's tail. Pieces sort by step, and then by time."""

    min_step: int
    min_start_ns: float
    file: DataFileId
    row_group: int


def order_pieces(
    row_groups: dict[DataFileId, dict[int, Extent]], tail_min_step: int, as_recorded: bool
) -> list[ScanPiece]:
    """Orders the row groups, which are given in the order of writing, together with the tail.

    The order is by step, or with `as_recorded` that of writing within each partition. Either way,
    the pieces that have no step at all come first.
    """
    pieces_by_partition = defaultdict(list)
    for file, extents in row_groups.items():
        for row_group, extent in extents.items():
            min_step, _ = extent.bounds.get("step", (NO_STEP, NO_STEP))
            min_start_ns, _ = extent.bounds["start_ns"]
            piece = ScanPiece(min_step, min_start_ns, file, row_group)
            pieces_by_partition[file.partition].append(piece)

    # How far through its partition each piece is, from 0 to 1.
    progress = {
        piece: index / len(pieces)
        for pieces in pieces_by_partition.values()
        for index, piece in enumerate(pieces)
    }
    progress[ScanPiece(tail_min_step, math.inf, TAIL, row_group=0)] = 1.0
    if not as_recorded:
        return sorted(progress)
    # Partitions are read side by side, so that little has to be held for the slowest.
    return sorted(progress, key=lambda piece: (piece.min_step != NO_STEP, progress[piece], piece))


def min_later_steps(pieces: list[ScanPiece]) -> list[float]:
    """Returns, for each piece, the lowest step of the pieces after it: infinity for the last."""
    steps = []
    min_step = math.inf
    for piece in reversed(pieces):
        steps.append(min_step)
        min_step = min(min_step, piece.min_step)
    return steps[::-1]
