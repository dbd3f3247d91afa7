"""A worker's bookkeeping of offsets: how far it has read, and what it may commit."""

from ticktrace_schemas.stage import Stage
from ticktrace_transport.log import Checkpoint, Record


class OffsetTracker:
    """Where a worker stands in each partition of its stage's topic. It never calls the log."""

    def __init__(self, stage: Stage, bounds_at_start: list[range]) -> None:
        self.positions: dict[int, int] = {}  # the next offset, for each partition that it has
        self._stage = stage
        self._bounds_at_start = bounds_at_start
        self._committed: dict[int, Checkpoint] = {}
        self._revoked_positions: dict[int, int] = {}

    def assign(self, partition: int, checkpoint: Checkpoint) -> None:
        """Takes on a partition, to be read from its last commit."""
        self.positions[partition] = checkpoint.offset
        self._committed[partition] = checkpoint

    def revoke(self, partition: int) -> None:
        """Gives up a partition, if the worker has it, and has the stage forget it too."""
        if partition in self.positions:
            self._revoked_positions[partition] = self.positions.pop(partition)
            self._stage.revoke(partition)

    def revoke_all(self) -> None:
        """Gives up every partition."""
        for partition in list(self.positions):
            self.revoke(partition)

    def start_offsets(self, lookback_records: int) -> list[int]:
        """Returns where a stage outside any group begins each partition.

        That is where its last consumer stopped, or else `lookback_records` records before the end.
        """
        starts = []
        for partition, bound in enumerate(self._bounds_at_start):
            start = self._revoked_positions.get(partition, bound.stop - lookback_records)
            starts.append(max(start, bound.start))
        return starts

    def late_start(self, partition: int, checkpoint: Checkpoint) -> int:
        """Returns where a new group is to begin a long partition, or else 0."""
        lookback = self._stage.first_lookback_records
        if lookback is None or checkpoint.progress:
            return 0
        return max(self._bounds_at_start[partition].stop - lookback, 0)

    def is_repeat(self, record: Record) -> bool:
        """Returns whether a record is read only to rebuild state, and was handled before."""
        if self._stage.lookback_records is not None:
            return record.offset < self._bounds_at_start[record.partition].stop
        return record.offset < self._committed[record.partition].progress

    def unreached_ends(self) -> dict[int, int]:
        """Returns each partition's end at the start, where this worker has not read that far."""
        return {
            partition: bound.stop
            for partition, bound in enumerate(self._bounds_at_start)
            if bound and self.positions.get(partition, -1) < bound.stop
        }

    def uncommitted(self) -> dict[int, Checkpoint]:
        """Returns the checkpoints that have changed. None goes past what the stage still holds."""
        changed = {}
        for partition, position in self.positions.items():
            committed = self._committed[partition]
            oldest_held = self._stage.oldest_held_offset(partition)
            checkpoint = Checkpoint(
                offset=position if oldest_held is None else oldest_held,
                progress=max(position, committed.progress),
            )
            if checkpoint != committed:
                changed[partition] = checkpoint
        return changed

    def mark_committed(self, checkpoints: dict[int, Checkpoint]) -> None:
        """Notes that the log has these checkpoints."""
        self._committed |= checkpoints
