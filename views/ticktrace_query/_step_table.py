"""The table of an attempt's steps: a row for each rank and step."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from ticktrace._shared.selectors import Ranges
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.cells import Cells
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.step_times import FIGURES
from ticktrace_query._reading import feed
from ticktrace_query._stored_job import StoredJob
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

    def collect(cells: Cells, ns_by_part: dict[str, Array]) -> None:
        chosen = cells.filled[_is_within(cells.rank_of(cells.filled), ranks)]
        chosen = chosen[np.argsort(cells.step_of(chosen), kind="stable")]
        numbers = history.order.numbers(cells.steps)[chosen % len(cells.steps)]
        is_wanted = _is_within(numbers, steps)
        chosen = chosen[is_wanted]
        pieces["rank"].append(cells.rank_of(chosen))
        pieces["step"].append(numbers[is_wanted])
        pieces["start_ns"].append(cells.start[chosen])
        for column, part in _TIMES.items():
            pieces[column].append(np.rint(ns_by_part[part][chosen]).astype(np.int64))

    # A step's time begins at the end of the one before it.
    with_previous = [(max(first - 1, 0), last) for first, last in steps]
    history = History(max_steps=1, has_gaps=bool(steps), on_steps=collect)
    feed(history, stored, attempt, Query([], with_previous), reaches_end=not steps)
    failures = history.errors.failed_sources.items()
    warnings = [f"some events could not be read as {name}: {error}" for name, error in failures]
    if not pieces:
        return _SCHEMA.empty_table(), warnings

    columns = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    trainers = attempt.trainers_by_rank()
    distinct_ranks, rank_indexes = np.unique(columns["rank"], return_inverse=True)
    hosts = pa.array([trainers[rank].host for rank in distinct_ranks.tolist()], pa.string())
    return pa.table({"host": hosts.take(rank_indexes), **columns}, schema=_SCHEMA), warnings


def _is_within(numbers: Array, ranges: Ranges) -> Array:
    is_within = np.full(len(numbers), not ranges)
    for first, last in ranges:
        is_within |= (numbers >= first) & (numbers <= last)
    return is_within
