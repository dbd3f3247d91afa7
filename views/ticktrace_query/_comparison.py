"""Two attempts side by side: their step times by phase, and the first probe that differs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ticktrace._shared.selectors import Ranges
from ticktrace_analysis.comparison import compare_probes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.evidence import probes
from ticktrace_analysis.model.evidence.probes import Probe
from ticktrace_analysis.model.step_times import FIGURES
from ticktrace_analysis.wording import ms
from ticktrace_query import _reading, _step_window
from ticktrace_query._overview import new_rows
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.rows import Array
from ticktrace_store.reader import Query

Side = tuple[StoredJob, Attempt]
_PARTS = ("step", *FIGURES)


def compare(a: Side, b: Side, steps: Ranges, rtol: float) -> dict[str, Any]:
    """What `ticktrace compare --json` prints."""
    compared = compare_probes(_probes(*a, steps), _probes(*b, steps), rtol)
    first = _difference(*compared.first) if compared.first else None
    return {
        "a": _reading.despite_damage(lambda: _step_times(*a, steps)),
        "b": _reading.despite_damage(lambda: _step_times(*b, steps)),
        "probes": {"compared": compared.compared, "differing": compared.differing, "first": first},
    }


def _difference(a: Probe, b: Probe) -> dict[str, Any]:
    return {
        "step": a.step if a.step >= 0 else None,
        "rank": a.rank,
        "name": a.name,
        "a": a.statistics,
        "b": b.statistics,
    }


def _step_times(stored: StoredJob, attempt: Attempt, steps: Ranges) -> dict[str, Any]:
    window = _step_window.choose(stored, attempt, Query([], steps), last=None)
    means_ns: dict[str, list[Array]] = defaultdict(list)  # over the ranks, by part and then by step
    used = set()
    last_place = -1
    for model in _reading.stretches_of(stored, attempt, window):
        times = model.times if len(model.times) else model.all_times
        times = times.during(new_rows(times, last_place))
        if len(times):
            last_place = int(times.steps[-1])
            used |= {"step", *times.used}
            for part in _PARTS:
                means_ns[part].append(mean(times[part]).astype(np.float32))
    medians_ns = {part: median(np.concatenate(means_ns[part])) for part in _PARTS if part in used}
    return {
        "job": attempt.job,
        "attempt": attempt.name,
        "ranks": attempt.ranks,
        "steps": len(model.history.trend),
        "median_ms": {part: ms(np.nan_to_num(ns)) for part, ns in medians_ns.items()},
    }


def _probes(stored: StoredJob, attempt: Attempt, steps: Ranges) -> Iterator[Probe]:
    query = Query(attempt.streams, steps, columns=["kind", *probes.COLUMNS])
    for rows in stored.reader.scan(query):
        yield from probes.read(rows.filter(pc.field("kind") == "probe"))
