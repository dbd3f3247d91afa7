"""Finds a consumer that still answers its polls, but no longer brings what the log has."""

import time
from collections.abc import Mapping

from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.stage import Stage
from ticktrace_transport.log import Log

CHECK_SECONDS = 10.0
_STRIKES = 3  # in a row, so that a rebalance or a broker's restart has time to pass


class Watchdog:
    def __init__(self, log: Log, step: Stage) -> None:
        self._log, self._step = log, step
        self._check_at = time.monotonic() + CHECK_SECONDS
        self._waiting: dict[int, tuple[int, int]] = {}  # by partition: position, and strikes
        self._was_idle = False

    def check(self, positions: Mapping[int, int], idle: bool) -> None:
        """Raises RetryLater for a stall, and for a log that is away, about which polls are silent.

        `idle` is whether the last poll was empty: a partition that waits its turn is not stuck.
        A worker without partitions watches its group instead: it may have dropped out unawares.
        """
        self._was_idle |= idle
        if time.monotonic() < self._check_at:
            return
        step, before, self._waiting = self._step, self._waiting, {}
        bounds = self._log.bounds(step.topic)
        if not positions and step.reads_back is None:
            checkpoints = self._log.checkpoints(step.stage, step.topic)
            positions = {n: checkpoint.progress for n, checkpoint in enumerate(checkpoints)}
        for n, position in positions.items():
            if bounds[n] and position < bounds[n].stop:
                last, strikes = before.get(n, (None, 0))
                strikes = strikes + self._was_idle if position == last else 0
                if strikes >= _STRIKES:
                    raise RetryLater(f"{step.topic}/{n} is stuck at offset {position}")
                self._waiting[n] = position, strikes
        self._check_at, self._was_idle = time.monotonic() + CHECK_SECONDS, False
