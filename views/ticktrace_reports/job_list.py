"""The list of jobs as rows of text and numbers, for a terminal, JSON or a page."""

from typing import Any, TextIO

import pyarrow as pa

from ticktrace_analysis.wording import name_ranks
from ticktrace_reports.text import print_table
from ticktrace_settings.notation import rfc3339

TEXT_COLUMNS = ["job", "attempt", "state", "started", "last_seen"]
NUMBER_COLUMNS = ["ranks", "events", "dropped", "missing"]


def to_rows(jobs: pa.Table) -> list[dict[str, Any]]:
    """The rows of `Traces.jobs`, with their times in RFC 3339."""
    for name in ("started", "last_seen"):
        times = [rfc3339(us * 1000) for us in jobs[name].cast(pa.int64()).to_pylist()]
        jobs = jobs.set_column(jobs.column_names.index(name), name, pa.array(times, pa.string()))
    return list(jobs.to_pylist())


def show(rows: list[dict[str, Any]], file: TextIO) -> None:
    """Prints the rows as a table."""
    columns = TEXT_COLUMNS + NUMBER_COLUMNS
    header = [*(column.upper().replace("_", " ") for column in columns), "WORST"]
    cells = [[*(str(row[column]) for column in columns), worst_in_short(row)] for row in rows]
    print_table(header, cells, range(len(TEXT_COLUMNS), len(columns)), file)


def worst_in_short(row: dict[str, Any]) -> str:
    """Such as "critical hang, rank 3 (+1)"; "none"; or nothing, while none has been found."""
    worst = row["worst"]
    if not worst:
        return "" if row["incidents"] is None else "none"
    text = f"{worst['severity']} {worst['kind']}"
    if worst["ranks"]:
        text += f", {name_ranks(worst['ranks'])}"
    return f"{text} (+{row['incidents'] - 1})" if row["incidents"] > 1 else text
