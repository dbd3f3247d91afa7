"""Two attempts side by side: their step times by phase, and the first probe that differs."""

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
from ticktrace_analysis.wording import ms
from ticktrace_query._reading import read_model
from ticktrace_query._stored_job import StoredJob
from ticktrace_store.reader import Query

Side = tuple[StoredJob, Attempt]


def compare(a: Side, b: Side, steps: Ranges, rtol: float) -> dict[str, Any]:
    """What `ticktrace compare --json` prints."""
    compared = compare_probes(_probes(*a, steps), _probes(*b, steps), rtol)
    first = _difference(*compared.first) if compared.first else None
    return {
        "a": _step_times(*a, steps),
        "b": _step_times(*b, steps),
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
    model, _ = read_model(stored, attempt, Query([], steps))
    every = model.history.times()
    warm = model.times if len(model.times) else every
    parts = ("step", *warm.used) if len(warm) else ()
    return {
        "job": attempt.job,
        "attempt": attempt.name,
        "ranks": attempt.ranks,
        "steps": len(every),
        "median_ms": {part: ms(np.nan_to_num(median(mean(warm[part])))) for part in parts},
    }


def _probes(stored: StoredJob, attempt: Attempt, steps: Ranges) -> Iterator[Probe]:
    query = Query(attempt.streams, steps, columns=["kind", *probes.COLUMNS])
    for rows, _ in stored.reader.scan(query):
        yield from probes.read(rows.filter(pc.field("kind") == "probe"))
