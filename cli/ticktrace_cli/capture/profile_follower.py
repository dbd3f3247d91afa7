"""Gathers the spans of an automatic capture as they come through `timeline`."""

import numpy as np

from ticktrace_analysis.live.self_times import RankProfile
from ticktrace_cli.capture.follower import Follower
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, StreamRole
from ticktrace_schemas.status import StreamStatus
from ticktrace_transport.log import Log


class ProfileFollower(Follower):
    """Follows a job, and keeps what some of its trainers and their profilers record."""

    def __init__(self, log: Log, job: str, targets: list[StreamStatus]) -> None:
        super().__init__(log, job)
        self.profiles: dict[int, RankProfile] = {}  # by rank, in the order of the targets
        self._targets = targets
        self._steps = 0, -1

    def gather(self, steps: tuple[int, int]) -> None:
        """Begins anew, for a capture of these steps. The script may profile others itself."""
        self._steps = steps
        self.profiles = {target.rank: RankProfile() for target in self._targets}

    def take_events(self, batch: Batch, stream_ids: Array) -> None:
        first, last = self._steps
        streams = batch.streams
        is_in_steps = (batch.events["step"] >= first) & (batch.events["step"] <= last)
        for target, profile in zip(self._targets, self.profiles.values(), strict=False):
            own = np.flatnonzero(stream_ids == np.uint64(int(target.stream, 16)))
            if len(own):
                profile.add_trainer(batch, own)
            is_its_process = (streams["rank"] == target.rank) & (streams["pid"] == target.pid)
            is_its_capture = is_its_process & (streams["role"] == StreamRole.CAPTURE)
            captured = np.flatnonzero(batch.per_event(is_its_capture) & is_in_steps)
            if len(captured):
                profile.add_capture(batch, captured)
