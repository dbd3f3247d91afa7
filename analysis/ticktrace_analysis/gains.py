"""What the job would gain without each of its faults, by replaying its steps."""

from collections.abc import Collection, Iterable

import numpy as np

from ticktrace_analysis.candidates import Candidate, LostTime
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import Array


class Gains:
    """Of the candidates that are time of some ranks. Each gain is by row of `job.times`."""

    def __init__(self, job: JobModel, candidates: Iterable[Candidate]) -> None:
        self._job = job
        found = ((each, each.excess_ns(job)) for each in candidates if isinstance(each, LostTime))
        self._excess_ns = {candidate: ns for candidate, ns in found if ns is not None}
        self.by_candidate = {candidate: self._gain_ns(candidate) for candidate in self._excess_ns}

    def share(self, candidate: LostTime) -> float:
        """The share of its steps that the job would gain."""
        episode = candidate.episode
        if candidate not in self.by_candidate or not episode.lost_ns:
            return episode.share
        return min(episode.share * float(self.by_candidate[candidate].sum()) / episode.lost_ns, 1)

    def divided_ns(self) -> dict[LostTime, Array]:
        """The gains, cut down in each step to add up to no more than that of mending them all."""
        if len(self.by_candidate) < 2:
            return self.by_candidate
        claimed_ns = np.sum(list(self.by_candidate.values()), axis=0)
        scale = (self._without(self._excess_ns) / claimed_ns.clip(min=1)).clip(max=1)
        return {candidate: ns * scale for candidate, ns in self.by_candidate.items()}

    def _gain_ns(self, candidate: LostTime) -> Array:
        """Two faults may hide each other, so each is also tried as the last to be mended."""
        alone_ns = self._without([candidate])
        others = [each for each in self._excess_ns if each is not candidate and each.is_mishap]
        if not others:
            return alone_ns
        as_last_ns = self._without([*others, candidate]) - self._without(others)
        return np.asarray(np.maximum(alone_ns, as_last_ns))

    def _without(self, candidates: Collection[LostTime]) -> Array:
        excesses_ns = [self._excess_ns[each] for each in candidates]
        evens_microbatches = any(each.is_of_microbatches for each in candidates)
        return self._job.replay.gain_ns(excesses_ns, evens_microbatches)
