"""Two jobs side by side: their step times by phase, and the first probe that differs."""

from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import pyarrow.compute as pc

from ticktrace_analysis.comparison import compare_probes
from ticktrace_analysis.findings import ms
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.evidence import probes
from ticktrace_analysis.model.evidence.probes import Probe
from ticktrace_analysis.model.step_times import PARTS
from ticktrace_cli import console
from ticktrace_query import _report
from ticktrace_settings.settings import Settings
from ticktrace_store.reader import JobReader, Query

Opened = tuple[JobReader, Attempt]


def compare(
    settings: Settings, a: Opened, b: Opened, steps: list[tuple[int, int]], rtol: float
) -> dict[str, Any]:
    found = compare_probes(_probes(*a, steps), _probes(*b, steps), rtol)
    first = found.first and {
        "step": found.first[0].step if found.first[0].step >= 0 else None,
        **{"rank": found.first[0].rank, "name": found.first[0].name},
        **{"a": found.first[0].summary, "b": found.first[1].summary},
    }
    return {
        "a": _side(settings, *a, steps),
        "b": _side(settings, *b, steps),
        "probes": {"compared": found.compared, "differing": found.differing, "first": first},
    }


def show(compared: dict[str, Any], file: TextIO) -> None:
    for label in "ab":
        line = "job {job}, attempt {attempt}; ranks: {ranks}, steps: {steps}"
        print(console.printable(f"{label.upper()}: {line.format(**compared[label])}"), file=file)
    a, b = (compared[label]["median_ms"] for label in "ab")
    times = {
        p: (a.get(p, 0), b.get(p, 0)) for p in ("step", *PARTS, "pause") if a.get(p) or b.get(p)
    }
    if times:
        rows = [
            [part, f"{x:.2f}", f"{y:.2f}", f"{y - x:+.2f}", f"{y / x - 1:+.0%}" if x else ""]
            for part, (x, y) in times.items()
        ]
        print("\nMedian time in a step:", file=file)
        console.print_table(["", "A ms", "B ms", "change ms", ""], rows, 1, file)
    print("", *map(console.printable, _probe_lines(compared["probes"])), sep="\n", file=file)


def _probe_lines(found: dict[str, Any]) -> Iterator[str]:
    if not (first := found["first"]):
        agree = f"All {found['compared']:,} probes that both have agree."
        yield agree if found["compared"] else "They have no probe in common."
        return
    when = "outside the steps" if first["step"] is None else f"in step {first['step']}"
    yield (
        f"{found['differing']:,} of {found['compared']:,} probes differ. The first is"
        f" `{first['name']}` on rank {first['rank']} {when}:"
    )
    for label in "ab":
        yield f"  {label.upper()}: " + ", ".join(f"{k} {v}" for k, v in first[label].items())


def _side(
    settings: Settings, reader: JobReader, attempt: Attempt, steps: list[tuple[int, int]]
) -> dict[str, Any]:
    made = _report.of_store(settings, reader, attempt, Query([], steps))
    times = made.job.times if len(made.job.times) else made.times
    parts = ("step", *times.used) if len(times) else ()
    return {
        **{"job": attempt.job, "attempt": attempt.name},
        **{"ranks": attempt.ranks, "steps": len(made.times)},
        "median_ms": {part: ms(np.nan_to_num(median(mean(times[part])))) for part in parts},
    }


def _probes(reader: JobReader, attempt: Attempt, steps: list[tuple[int, int]]) -> Iterator[Probe]:
    for rows, _ in reader.scan(Query(attempt.streams, steps, columns=["kind", *probes.COLUMNS])):
        yield from probes.read(rows.filter(pc.field("kind") == "probe"))
