"""Tells a job's new summaries from those that a restarted worker has sent again."""

from collections.abc import Container
from dataclasses import replace
from itertools import repeat

import numpy as np

from ticktrace_analysis.model.arrays import run_starts
from ticktrace_schemas import seen_summaries
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.steps import Steps
from ticktrace_schemas.summary import Summary, Tally


class Repeats:
    """Remembers which events have been counted, and how far each stream's steps have come."""

    def __init__(self) -> None:
        self.events = SeenEvents()
        self._last_rows: dict[int, int] = {}  # by stream: the index of its newest step

    def without(self, summary: Summary) -> Summary:
        """What is new in a summary. A revised row is not: the first one has been used by then."""
        steps = self._new_steps(summary.steps)
        evidence = summary.evidence
        if evidence:
            new = np.flatnonzero(seen_summaries.is_unseen(self.events, evidence))
            if len(new) < len(evidence.events):
                evidence = evidence.select(new) if len(new) else None
        return replace(summary, steps=steps, evidence=evidence, tally=self._new(summary.tally))

    def keep_only(self, streams: Container[str]) -> None:
        """Forgets all streams but these."""
        self.events.keep_only(streams)
        last_rows = self._last_rows.items()
        self._last_rows = {key: index for key, index in last_rows if f"{key:016x}" in streams}

    def _new_steps(self, steps: Steps) -> Steps:
        """A summary has each stream's rows together, and each step once."""
        if not len(steps):
            return steps
        streams, indexes = steps.rows["stream"], steps.rows["index"]
        firsts = np.flatnonzero(run_starts(streams))
        ids = streams[firsts].tolist()
        known = np.fromiter(map(self._last_rows.get, ids, repeat(-1)), np.int64, len(ids))
        newest = np.maximum(np.maximum.reduceat(indexes, firsts), known)
        self._last_rows.update(zip(ids, newest.tolist(), strict=True))
        return steps.where(indexes > np.repeat(known, np.diff(firsts, append=len(steps))))

    def _new(self, tally: Tally) -> Tally:
        is_new = seen_summaries.admit_runs(self.events, tally.runs)
        if is_new.all():
            return tally
        is_repeated = np.isin(tally.buckets["source"], tally.runs["source"][~is_new])
        return Tally(tally.names, tally.runs.where(is_new), tally.buckets.where(~is_repeated))
