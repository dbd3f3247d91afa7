from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ticktrace_cli import console, parsing, wiring
from ticktrace_cli.settings import Settings, option, with_settings
from ticktrace_schemas.errors import BadInput


@with_settings
def import_(
    settings: Settings,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")],
    job: Annotated[str, option("job", "The job to put them in.")],
    attempt: Annotated[str, typer.Option(help="The attempt to put them in.")] = "import",
    wait: Annotated[bool, typer.Option("--wait", help="With brokers, wait for the store.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds that --wait waits.", min=0)] = 600,
    parallel: Annotated[
        int | None, typer.Option(help="Files to read at once. Default: one for each core.", min=1)
    ] = None,
    files: wiring.Files = wiring.TraceFiles.CHROME,
) -> None:
    """Publish Chrome traces (.json or .json.gz), such as those of PyTorch's profiler.

    A faulty file is left out whole and named, and the rest are imported. Importing a file again
    adds nothing. Without brokers this returns when everything is stored.
    """
    from ticktrace_cli.importing import import_all
    from ticktrace_cli.pipeline import Pipeline
    from ticktrace_importers import sources
    from ticktrace_importers.json_stream import NotATrace

    job, attempt = parsing.job_name(job), parsing.job_name(attempt) if attempt else "import"
    found = {path: list(sources.find(path)) for path in paths}
    unique = list(
        {source.path.resolve(): source for each in found.values() for source in each}.values()
    )
    passed_over, imported, refused = set(), 0, 0
    with closing(Pipeline(settings, files)) as pipeline:
        for source, result in import_all(settings, unique, job, attempt, parallel):
            if isinstance(result, NotATrace) and not source.named:
                console.say(f"skipped {result}")
                passed_over.add(source.path.resolve())
            elif isinstance(result, BadInput):
                console.say(str(result))
                refused += 1
            else:
                skipped = "".join(f"; skipped {n:,} {what}" for what, n in result.skipped.items())
                told = f"{source.path}: rank {result.rank}, {result.events:,} events{skipped}"
                print(console.printable(told), flush=True)
                imported += 1
        if imported:
            pipeline.flush(
                [job], wait or not settings.brokers, timeout if settings.brokers else 1e9
            )
    empty = [p for p, each in found.items() if all(s.path.resolve() in passed_over for s in each)]
    if empty:
        raise BadInput(f"{empty[0]}: the folder has no Chrome trace (.json or .json.gz)")
    if refused:
        raise BadInput(f"{refused} of {refused + imported} files were not imported")
