"""`ticktrace export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings

_TIME = "RFC 3339, or an age such as 10m."
_PATTERN = "`*` is any text. May be repeated."


class ExportedTable(StrEnum):
    """What the rows of a file are."""

    EVENTS = "events"
    STEPS = "steps"


@with_settings
def export(
    settings: Settings,
    job: Annotated[str, option("job", "The job to export.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Ends in .json or .pftrace, and maybe .gz; or in .db, .csv or .parquet.",
        ),
    ] = None,
    per_rank: Annotated[
        Path | None,
        typer.Option(
            help="A folder for one Chrome trace a rank, as Holistic Trace Analysis reads."
        ),
    ] = None,
    table: Annotated[
        ExportedTable,
        typer.Option(help="`steps` is a row for each rank's step, as .csv or .parquet."),
    ] = ExportedTable.EVENTS,
    attempt: Annotated[str | None, typer.Option(help="Default: the latest.")] = None,
    ranks: Annotated[str | None, typer.Option(help="Such as 0-3,8.")] = None,
    steps: Annotated[str | None, typer.Option(help="Such as 10-20, both included.")] = None,
    since: Annotated[str | None, typer.Option(help=_TIME)] = None,
    until: Annotated[str | None, typer.Option(help=_TIME)] = None,
    thread: Annotated[list[str] | None, typer.Option(help=f"An id or a name. {_PATTERN}")] = None,
    name: Annotated[list[str] | None, typer.Option(help=f"An event's name. {_PATTERN}")] = None,
    no_align: Annotated[
        bool, typer.Option("--no-align", help="Keep each host's own clock.")
    ] = False,
) -> None:
    """Write a job, or a part of it, as one trace for Perfetto, or as a table."""
    from ticktrace_cli import exporting
    from ticktrace_query import JobTrace, Traces

    if (output is None) == (per_rank is None):
        raise BadInput("give either --output FILE or --per-rank FOLDER")
    if output:
        JobTrace.format_of(output)
    is_steps = table == ExportedTable.STEPS
    if is_steps and (per_rank or thread or name):
        raise BadInput("--table steps takes none of --per-rank, --thread and --name")
    rank_ranges = notation.ranges("--ranks", ranks)
    notation.ranges("--steps", steps)
    selection: dict[str, Any] = {
        "steps": steps,
        "since": None if since is None else notation.time_ns("--since", since),
        "until": None if until is None else notation.time_ns("--until", until),
    }
    if not is_steps:
        selection |= {"names": name, "threads": thread}

    chosen = Traces(settings).job(job, attempt)
    if output and is_steps:
        exporting.export_steps(chosen, output, ranks=ranks, **selection)
    elif output:
        exporting.export_file(chosen, output, ranks=ranks, align=not no_align, **selection)
    elif per_rank:
        exporting.export_each_rank(chosen, per_rank, rank_ranges, selection)
