from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, option, with_settings

_TIME = "RFC 3339, or an age such as 10m."
_PATTERN = "`*` is any text. May be repeated."


@with_settings
def export(
    settings: Settings,
    job: Annotated[str, option("job", "The job to export.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A name that ends in .json or .pftrace, and maybe .gz; or in .db.",
        ),
    ] = None,
    per_rank: Annotated[
        Path | None,
        typer.Option(
            help="A folder for one Chrome trace a rank, as Holistic Trace Analysis reads."
        ),
    ] = None,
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
    """Write a job, or a part of it, as one trace for Perfetto or chrome://tracing."""
    from ticktrace_query import _source
    from ticktrace_reports import trace_file
    from ticktrace_store.reader import Query
    from ticktrace_store.selection import Patterns

    if (output is None) == (per_rank is None):
        raise BadInput("give either --output FILE or --per-rank FOLDER")
    if output:
        trace_file.writer_for(output)
    wanted_ranks = notation.ranges("--ranks", ranks)
    query = Query([], notation.ranges("--steps", steps))
    if since is not None:
        query = replace(query, since_ns=notation.time_ns("--since", since))
    if until is not None:
        query = replace(query, until_ns=notation.time_ns("--until", until))

    reader, chosen = _source.open_job(settings, notation.job_name(job), attempt)
    streams = _source.of_ranks(chosen, wanted_ranks)
    patterns = Patterns(notation.names(thread), notation.names(name))
    query = replace(query, streams=streams)
    if per_rank:
        count = trace_file.write_each_rank(per_rank, reader, query, patterns)
        print(console.printable(f"Wrote {per_rank} from {chosen}; ranks: {count:,}"))
    elif output:
        counts = trace_file.write(output, reader, query, patterns, not no_align)
        trace_file.announce(output, chosen, counts)
