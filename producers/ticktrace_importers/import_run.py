"""One `ticktrace import`: what it reads, what it says of each file, and how it ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ticktrace_importers import archives, folders, sources
from ticktrace_importers.following import FolderWatcher
from ticktrace_importers.formats import ImportSummary, UnrelatedJson
from ticktrace_importers.parallel import Destination, ImportResult, import_all
from ticktrace_importers.sources import SourceFile
from ticktrace_schemas.errors import BadInput, RetryLater

_MIN_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 5.0

# Turns a path or a message into the text that the user sees, which has an archive's own path.
_Display = Callable[[object], str]


class ImportOutput(NamedTuple):
    """How an import talks to its user."""

    result: Callable[[str], None]  # takes a line about a file that is imported
    problem: Callable[[str], None]  # takes a warning or an error
    progress: Callable[[], AbstractContextManager[Callable[[int, int], None]]]


class ImportRun:
    """Imports files, folders and archives. A file that fails is named, and the rest go on."""

    def __init__(
        self, destination: Destination, rank: int | None, parallel: int | None, output: ImportOutput
    ) -> None:
        """`rank` overrides every file's own. `parallel` is how many files to read at once."""
        self.imported: set[Path] = set()
        self._failed: dict[Path, str] = {}  # each with its last error
        self._destination = destination
        self._rank = rank
        self._parallel = parallel
        self._output = output

    def once(self, paths: list[Path]) -> None:
        """Imports these files, and all that is below these folders."""
        by_path = {path: sources.find(path) for path in paths}
        every = [source for of_path in by_path.values() for source in of_path]
        every.sort(
            key=lambda source: source.is_named_by_user
        )  # Of a file found twice, the named one wins.
        distinct = list({source.path.resolve(): source for source in every}.values())
        packed = [source.path for source in distinct if archives.is_archive(source.path)]
        self._import_together([source for source in distinct if source.path not in packed])
        for path in packed:
            self._import_archive(path)

        reported = self.imported | self._failed.keys() | {path.resolve() for path in packed}
        for path, of_path in by_path.items():
            if not any(source.path.resolve() in reported for source in of_path):
                self._fail(path, f"{path}: the folder has no trace, profile or dump")

    def follow(self, watcher: FolderWatcher, should_stop: Callable[[], bool]) -> None:
        """Imports whatever is due, again and again. It rests for as long as it has worked."""
        while not should_stop():
            began = time.monotonic()
            try:
                self._import_due(watcher)
            except RetryLater as error:
                self._output.problem(f"{error}; trying again")
            worked_seconds = time.monotonic() - began
            time.sleep(min(max(worked_seconds, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    def raise_if_any_failed(self) -> None:
        """Raises BadInput with the count of the files that were not imported."""
        if self._failed:
            total = len(self.imported | self._failed.keys())
            outcome = "imported whole" if self.imported & self._failed.keys() else "imported"
            raise BadInput(f"{len(self._failed)} of {total} files were not {outcome}")

    def _import_due(self, watcher: FolderWatcher) -> None:
        due = watcher.due()
        packed = [source for source in due if archives.is_archive(source.path)]
        plain = [source for source in due if source not in packed]
        for source, result in self._import(plain, self._parallel or 1):
            position = result.position if isinstance(result, ImportSummary) else None
            watcher.note_result(source, position, self._is_whole(source))
        for source in packed:
            self._import_archive(source.path)
            watcher.note_result(source, None, self._is_whole(source))

    def _is_whole(self, source: SourceFile) -> bool:
        return source.path.resolve() not in self._failed

    def _import_archive(self, path: Path) -> None:
        """Imports an archive as the folder that it holds."""
        try:
            with archives.unpacked(path) as unpacked:
                for member in unpacked.skipped_members:
                    self._output.problem(f"skipped {path}/{member}")
                results = self._import_together(
                    sources.find_unpacked(unpacked), unpacked.with_archive_path
                )
        except BadInput as error:
            self._fail(path.resolve(), str(error))
            return
        if all(isinstance(result, UnrelatedJson) for result in results):
            self._fail(path.resolve(), f"{path}: the archive has no trace, profile or dump")
        else:
            self._failed.pop(path.resolve(), None)

    def _import_together(
        self, files: list[SourceFile], display: _Display = str
    ) -> list[ImportResult]:
        """Imports those of the files whose events are in no other."""
        duplicates = sources.find_duplicates(files)
        for path, other in duplicates.items():
            self._output.problem(display(f"skipped {path}: its events are in {other}"))
        chosen = [source for source in files if source.path not in duplicates]
        results = list(self._import(chosen, self._parallel, display))
        if self._rank is None:
            self._warn_of_rankless_folders(results)
        return [result for _, result in results]

    def _warn_of_rankless_folders(self, results: list[tuple[SourceFile, ImportResult]]) -> None:
        """Profiles that lie side by side and name no rank may be those of different ranks."""
        rankless = {
            folders.profile_root(source.path)
            for source, result in results
            if isinstance(result, ImportSummary) and source.rank is None and result.rank == 0
            if folders.step(source.path) is None
        }
        if len({folder.parent for folder in rankless}) < len(rankless):
            self._output.problem(
                f"warning: {len(rankless)} folders name no rank, and are all rank 0; if they are"
                " ranks, name them rank0, rank1 and so on, or import each with --rank"
            )

    def _import(
        self, files: list[SourceFile], parallel: int | None, display: _Display = str
    ) -> Iterator[tuple[SourceFile, ImportResult]]:
        files = [replace(source, rank_override=self._rank) for source in files]
        with self._output.progress() as progress:
            for source, result in import_all(files, self._destination, parallel, progress):
                self._report(source, result, display)
                yield source, result

    def _report(self, source: SourceFile, result: ImportResult, display: _Display) -> None:
        name = display(source.path)
        path = Path(name).resolve()
        if isinstance(result, UnrelatedJson) and not source.is_named_by_user:
            self._output.problem(f"skipped {display(result)}")
            self._failed.pop(path, None)
            return
        if not isinstance(result, ImportSummary):
            self._fail(path, display(result))
            return

        self.imported.add(path)
        if result.events or not source.resume_from:
            skipped = (f"; skipped {count:,} {what}" for what, count in result.skipped.items())
            counts = f"{result.events:,} events{''.join(skipped)}"
            self._output.result(f"{name}: rank {result.rank}, {counts}")
        if result.warning:
            self._output.problem(f"warning: {name}: {result.warning}")
        if result.fault:
            self._fail(path, f"{display(result.fault)}; the records before that are imported")
        else:
            self._failed.pop(path, None)

    def _fail(self, path: Path, message: str) -> None:
        if self._failed.get(path) != message:  # A followed file may fail again and again.
            self._output.problem(message)
        self._failed[path] = message
