"""The table of an attempt's steps: a row for each rank and step."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from ticktrace._shared.selectors import Ranges
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.step_times import FIGURES
from ticktrace_analysis.model.waiting_steps import PlacedSteps
from ticktrace_query._reading import feed, late_row_warnings
from ticktrace_query._step_window import Window
from ticktrace_query._stored_job import StoredJob
from ticktrace_query._summaries import is_within
from ticktrace_schemas.rows import Array
from ticktrace_store.reader import Query

_TIMES = {"duration_ns": "step"} | {f"{name}_ns": name for name in FIGURES}
_SCHEMA = pa.schema(
    [("rank", pa.int32()), ("host", pa.string())]
    + [(name, pa.int64()) for name in ("step", "start_ns", *_TIMES)]
)


def read_steps(
    stored: StoredJob, attempt: Attempt, ranks: Ranges, steps: Ranges
) -> tuple[pa.Table, list[str]]:
    """The table, and warnings. It reads all ranks: a collective's wait depends on the others."""
    pieces: dict[str, list[Array]] = defaultdict(list)

    def collect(placed: PlacedSteps, ns_by_part: dict[str, Array]) -> None:
        rows = placed.rows
        chosen = np.flatnonzero(is_within(rows["rank"], ranks))
        chosen = chosen[np.lexsort((rows["rank"][chosen], placed.places[chosen]))]
        for column in ("rank", "step", "start_ns"):
            pieces[column].append(rows[column][chosen])
        for column, part in _TIMES.items():
            ns = ns_by_part[part][chosen] if part in ns_by_part else np.zeros(len(chosen), np.int64)
            pieces[column].append(ns)

    history = History(has_gaps=bool(steps), on_steps=collect)
    window = Window(Query([], steps), reaches_end=not steps)
    for _ in feed(history, stored, attempt, window, with_events=False):
        pass
    failures = history.errors.failed_sources.items()
    warnings = [f"some events could not be read as {name}: {error}" for name, error in failures]
    warnings += late_row_warnings(history)
    if not pieces:
        return _SCHEMA.empty_table(), warnings

    columns = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    trainers = attempt.trainers_by_rank()
    distinct_ranks, rank_indexes = np.unique(columns["rank"], return_inverse=True)
    hosts = pa.array([trainers[rank].host for rank in distinct_ranks.tolist()], pa.string())
    return pa.table({"host": hosts.take(rank_indexes), **columns}, schema=_SCHEMA), warnings
