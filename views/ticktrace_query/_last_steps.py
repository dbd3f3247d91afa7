"""Finds where a job has made its last steps, however long it has stood still since."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MIN
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query import _reading, _summaries
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.rows import Array, positions_by_key
from ticktrace_store.reader import Query

_SAMPLED_RANKS = 4
_STEPS_LOOKED_AT = 8  # of each of those ranks
_FIRST_LOOK_BACK_NS = 10 * 10**9
_LOOK_BACK_GROWTH = 4
_HUNG_STEP_FACTOR = 10  # A last step that takes so many usual ones has hung until a timeout.
_STEP = np.dtype([("rank", "i8"), ("start", "i8"), ("end", "i8")])


class LastSteps(NamedTuple):
    """The time of a job's last few ordinary steps, and their usual length. Later ones sort last."""

    end_ns: int
    start_ns: int
    usual_ns: int

    @property
    def overdue_ns(self) -> int:
        """A time by which the next step would have ended, so that it shows where it has stopped."""
        return self.end_ns + 2 * self.usual_ns


def find_last_steps(stored: StoredJob, attempt: Attempt, query: Query) -> LastSteps | None:
    """Of the steps that a query's ranks have begun by its end. None if they have finished none."""
    trainers = sorted(
        (stream for stream in query.streams if stream.role == "trainer"),
        key=lambda stream: (stream.step >= 0, stream.seen_ns),
    )[-_SAMPLED_RANKS:]
    if not trainers:
        return None
    query = replace(query, streams=trainers, since_ns=INT64_MIN)
    start_ns = min(stream.started_ns for stream in trainers)
    end_ns = min(max(stream.seen_ns for stream in trainers), query.until_ns)

    # It looks ever further back, so that it need not open each file of a long job.
    look_back_ns = _FIRST_LOOK_BACK_NS
    while True:
        is_whole = end_ns - look_back_ns <= start_ns
        recent = query if is_whole else replace(query, since_ns=end_ns - look_back_ns)
        by_rank = _reading.despite_damage(partial(_newest_steps, stored, attempt, recent))
        if is_whole or max(map(len, by_rank), default=0) == _STEPS_LOOKED_AT:
            return max(map(_of_one_rank, by_rank), default=None)
        look_back_ns *= _LOOK_BACK_GROWTH


def _newest_steps(stored: StoredJob, attempt: Attempt, query: Query) -> list[Array]:
    """For each rank that has steps, its last few in order."""
    by_rank: list[Array] = []
    for portion in _summaries.read(stored, attempt, query):
        rows = portion.steps.rows
        columns = [rows["rank"], rows["start_ns"], rows["start_ns"] + rows["span_ns"]]
        steps = np.concatenate([*by_rank, np.rec.fromarrays(columns, _STEP)])
        steps = steps[np.argsort(steps["start"], kind="stable")]
        by_rank = [
            steps[own[-_STEPS_LOOKED_AT:]] for own in positions_by_key(steps["rank"]).values()
        ]
    return by_rank


def _of_one_rank(steps: Array) -> LastSteps:
    start_ns = int(steps["start"][0])
    # A step's time begins at the end of the one before it.
    lengths_ns = np.diff(steps["end"], prepend=start_ns)
    usual_ns = int(np.median(lengths_ns[:-1] if len(steps) > 1 else lengths_ns))
    has_timed_out = lengths_ns[-1] > _HUNG_STEP_FACTOR * usual_ns
    return LastSteps(int(steps["end"][-2 if has_timed_out else -1]), start_ns, usual_ns)
