"""`ticktrace import`."""

from pathlib import Path
from typing import Annotated

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_cli.workers import wiring
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings


@with_settings
def import_(
    settings: Settings,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Files, folders, or tar or zip archives."),
    ],
    job: Annotated[str, option("job", "The job to put them in.")],
    attempt: Annotated[str, typer.Option(help="The attempt to put them in.")] = "import",
    rank: Annotated[
        int | None,
        typer.Option(help="The rank to give every file. Default: its own.", min=0, max=2**31 - 1),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on as the folders are written, until Ctrl-C.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="With brokers, wait for the store.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds that --wait waits.", min=0)] = 600,
    parallel: Annotated[
        int | None, typer.Option(help="Files to read at once. Default: one for each core.", min=1)
    ] = None,
    files: flags.TraceFiles = wiring.RollingFormat.CHROME,
) -> None:
    """Publish what profilers wrote: Chrome traces, Flight Recorder dumps, and MindSpore's files.

    Those of msprof and msprobe are read too. A faulty file is named, and the rest are imported.
    Importing a file again adds nothing. Without brokers this returns when everything is stored.
    """
    from ticktrace_cli.publishing.importing import ImportOptions, import_paths

    options = ImportOptions(
        job=notation.job_name(job),
        attempt=notation.job_name(attempt or "import"),
        rank=rank,
        follow=follow,
        wait=wait,
        timeout_seconds=timeout,
        parallel=parallel,
        files=files,
    )
    import_paths(settings, paths, options)
