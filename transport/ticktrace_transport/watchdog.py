"""Finds a consumer that still answers its polls, but no longer brings what the log has."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.stage import Stage
from ticktrace_transport.log import Log

CHECK_SECONDS = 10.0
_MAX_STALLED_CHECKS = 3  # in a row, so that a rebalance or a broker's restart has time to pass


class _LaggingPartition(NamedTuple):
    """A partition that had unread records at the last check."""

    position: int
    stalled_checks: int


class Watchdog:
    """Compares one consumer's positions with the log's ends, every CHECK_SECONDS."""

    def __init__(self, log: Log, stage: Stage) -> None:
        self._log = log
        self._stage = stage
        self._next_check_at = time.monotonic() + CHECK_SECONDS
        self._lagging: dict[int, _LaggingPartition] = {}
        self._was_idle = False  # whether any poll since the last check was empty

    def check(self, positions: Mapping[int, int], is_idle: bool) -> None:
        """Raises RetryLater for a stall, and for a log that is away, about which polls are silent.

        `is_idle` is whether the last poll was empty: a partition that waits its turn is not stuck.
        A worker without partitions watches its group instead: it may have dropped out unawares.
        """
        self._was_idle |= is_idle
        if time.monotonic() < self._next_check_at:
            return
        topic = self._stage.topic
        lagging_before = self._lagging
        self._lagging = {}
        bounds = self._log.bounds(topic)
        if not positions and self._stage.lookback_records is None:
            checkpoints = self._log.checkpoints(self._stage.name, topic)
            positions = dict(enumerate(checkpoint.progress for checkpoint in checkpoints))

        for partition, position in positions.items():
            if not bounds[partition] or position >= bounds[partition].stop:
                continue
            stalled_checks = 0
            before = lagging_before.get(partition)
            if before and before.position == position:
                stalled_checks = before.stalled_checks
                if self._was_idle:
                    stalled_checks += 1
            if stalled_checks >= _MAX_STALLED_CHECKS:
                raise RetryLater(f"{topic}/{partition} is stuck at offset {position}")
            self._lagging[partition] = _LaggingPartition(position, stalled_checks)
        self._next_check_at = time.monotonic() + CHECK_SECONDS
        self._was_idle = False
