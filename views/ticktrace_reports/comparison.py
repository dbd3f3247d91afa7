"""The comparison of two jobs, for a terminal."""

from collections.abc import Iterator
from typing import Any, TextIO

from ticktrace_analysis.model.step_times import FIGURES
from ticktrace_reports.text import print_table, printable


def show(compared: dict[str, Any], file: TextIO) -> None:
    """Prints the result of `Job.compare`."""
    for side in "ab":
        line = "job {job}, attempt {attempt}; ranks: {ranks}, steps: {steps}"
        print(printable(f"{side.upper()}: {line.format(**compared[side])}"), file=file)
    rows = list(_time_rows(compared["a"]["median_ms"], compared["b"]["median_ms"]))
    if rows:
        print("\nMedian time in a step:", file=file)
        print_table(["", "A ms", "B ms", "change ms", ""], rows, range(1, 5), file)
    print(file=file)
    for line in _probe_lines(compared["probes"]):
        print(printable(line), file=file)


def _time_rows(a: dict[str, float], b: dict[str, float]) -> Iterator[list[str]]:
    for part in ("step", *FIGURES):
        a_ms = a.get(part, 0)
        b_ms = b.get(part, 0)
        if a_ms or b_ms:
            change = f"{b_ms / a_ms - 1:+.0%}" if a_ms else ""
            yield [part, f"{a_ms:.2f}", f"{b_ms:.2f}", f"{b_ms - a_ms:+.2f}", change]


def _probe_lines(probes: dict[str, Any]) -> Iterator[str]:
    first = probes["first"]
    if not probes["compared"]:
        yield "They have no probe in common."
    elif not first:
        yield f"All {probes['compared']:,} probes that both have agree."
    else:
        when = "outside the steps" if first["step"] is None else f"in step {first['step']}"
        yield (
            f"{probes['differing']:,} of {probes['compared']:,} probes differ. The first is"
            f" `{first['name']}` on rank {first['rank']} {when}:"
        )
        for side in "ab":
            statistics = ", ".join(f"{name} {value}" for name, value in first[side].items())
            yield f"  {side.upper()}: {statistics}"
