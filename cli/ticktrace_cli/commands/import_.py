from pathlib import Path
from typing import Annotated

import typer

from ticktrace_cli.workers import wiring
from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings, option, with_settings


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
        int | None, typer.Option(help="Of every file. Default: its own.", min=0, max=2**31 - 1)
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on as the folders are written, until Ctrl-C.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="With brokers, wait for the store.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds that --wait waits.", min=0)] = 600,
    parallel: Annotated[
        int | None, typer.Option(help="Files to read at once. Default: one for each core.", min=1)
    ] = None,
    files: wiring.Files = wiring.RollingFormat.CHROME,
) -> None:
    """Publish what profilers wrote: Chrome traces, and the files of MindSpore, msprof and msprobe.

    A faulty file is named, and the rest are imported. Importing a file again adds nothing. Without
    brokers this returns when everything is stored.
    """
    from ticktrace_importers.import_run import ImportRun

    job, attempt = notation.job_name(job), notation.job_name(attempt) if attempt else "import"
    with log_choice.claimed(settings) as own:
        run = ImportRun(own, job, attempt, rank, parallel)
        with run.storing(files, wait, timeout):
            run.follow(paths, settings.prefix) if follow else run.once(paths)
    run.raise_if_any_failed()
