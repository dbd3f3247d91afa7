"""`ticktrace import`: runs an import with the pipeline beside it."""

import hashlib
import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ticktrace_cli import console
from ticktrace_cli.workers import claiming
from ticktrace_cli.workers.group import StopSignals
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_importers.following import FolderWatcher
from ticktrace_importers.import_run import ImportOutput, ImportRun
from ticktrace_importers.parallel import Destination
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings

_OUTPUT = ImportOutput(console.print_line, console.say, partial(console.progress, "Importing"))


@dataclass(frozen=True)
class ImportOptions:
    """The flags of `import`."""

    job: str
    attempt: str
    rank: int | None
    follow: bool
    wait: bool
    timeout_seconds: float
    parallel: int | None
    files: RollingFormat


def import_paths(settings: Settings, paths: list[Path], options: ImportOptions) -> None:
    """Imports what it can, and then raises BadInput if a file has failed."""
    with (
        claiming.claimed_for_job(settings) as claimed,
        closing(Pipeline(claimed, options.files, low_memory=True)) as pipeline,
    ):
        destination = Destination(claimed.open_log, options.job, options.attempt)
        run = ImportRun(destination, options.rank, options.parallel, _OUTPUT)
        if options.follow:
            signals = StopSignals()
            run.follow(_watcher(settings, paths, options), lambda: signals.received)
        else:
            run.once(paths)
        if run.imported and settings.brokers:
            pipeline.flush([options.job], options.wait, options.timeout_seconds)
        elif run.imported:
            pipeline.flush([options.job], wait=True, timeout_seconds=math.inf)
            pipeline.conclude([options.job])
    run.raise_if_any_failed()


def _watcher(settings: Settings, folders: list[Path], options: ImportOptions) -> FolderWatcher:
    """A folder need not be there yet. The same command gets the same journal."""
    for folder in folders:
        if folder.is_file():
            raise BadInput(f"{folder}: --follow takes folders")
    key = repr((options.job, options.attempt, options.rank, settings.brokers, settings.prefix))
    key += repr(sorted(folder.resolve() for folder in folders))
    journal = settings.data_dir / "follow" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    return FolderWatcher(folders, journal, Access.of(settings.data_dir), console.say)
