"""One `ticktrace import`: what it reads, what it says of each file, and how it ends."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ticktrace_cli import console
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import StopSignals
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_importers import archives, folders, sources
from ticktrace_importers.following import FolderWatcher
from ticktrace_importers.formats import OtherJson, Summary
from ticktrace_importers.parallel import import_all
from ticktrace_importers.sources import Source
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings.settings import Settings

_POLL_SECONDS = 0.5
_Shown = Callable[[object], str]  # makes a path or a message the text that the user sees


@dataclass
class ImportRun:
    settings: Settings
    job: str
    attempt: str
    rank: int | None
    parallel: int | None
    _imported: set[Path] = field(default_factory=set)
    _failed: dict[Path, str] = field(default_factory=dict)

    @contextmanager
    def storing(self, files: wiring.RollingFormat, wait: bool, timeout: float) -> Iterator[None]:
        is_embedded = not self.settings.brokers
        with closing(Pipeline(self.settings, files, is_frugal=True)) as pipeline:
            yield
            if self._imported:
                pipeline.flush(
                    [self.job], wait or is_embedded, math.inf if is_embedded else timeout
                )

    def once(self, paths: list[Path]) -> None:
        found = {path: sources.find(path) for path in paths}
        every = sorted((s for each in found.values() for s in each), key=lambda s: s.named)
        unique = list({source.path.resolve(): source for source in every}.values())
        packed = [source.path for source in unique if archives.is_one(source.path)]
        self._import_together([source for source in unique if source.path not in packed])
        for path in packed:
            self._import_archive(path)
        told = self._imported | self._failed.keys() | {path.resolve() for path in packed}
        for path, each in found.items():
            if not any(source.path.resolve() in told for source in each):
                self._fail(path, f"{path}: the folder has no trace, profile or dump")

    def follow(self, paths: list[Path], prefix: str) -> None:
        """A folder need not be there yet. The journal goes by the `prefix` that the user gave."""
        if file := next((path for path in paths if path.is_file()), None):
            raise BadInput(f"{file}: --follow takes folders")
        settings, signals = self.settings, StopSignals()
        key = repr((self.job, self.attempt, self.rank, settings.brokers, prefix))
        name = hashlib.sha256((key + repr(sorted(p.resolve() for p in paths))).encode()).hexdigest()
        journal = settings.data_dir / "follow" / f"{name[:16]}.json"
        watch = FolderWatcher(paths, journal, Access.of(settings.data_dir))
        while not signals.have_come:
            began = time.monotonic()
            try:
                self._import_due(watch)
            except RetryLater as error:
                console.say(f"{error}; trying again")
            time.sleep(min(max(time.monotonic() - began, _POLL_SECONDS), 10 * _POLL_SECONDS))

    def raise_if_any_failed(self) -> None:
        if self._failed:
            count = len(self._imported | self._failed.keys())
            whole = " whole" * bool(self._imported & self._failed.keys())
            raise BadInput(f"{len(self._failed)} of {count} files were not imported{whole}")

    def _import_due(self, watch: FolderWatcher) -> None:
        due = watch.due()
        packed = [source for source in due if archives.is_one(source.path)]
        plain = [source for source in due if source not in packed]
        for source, result in self._import(plain, self.parallel or 1):
            position = result.position if isinstance(result, Summary) else None
            watch.note(source, position, source.path.resolve() not in self._failed)
        for source in packed:
            self._import_archive(source.path)
            watch.note(source, None, source.path.resolve() not in self._failed)

    def _import_archive(self, path: Path) -> None:
        """Imports it as the folder that it holds."""
        try:
            with archives.unpacked(path) as unpacked:
                for member in unpacked.left_out:
                    console.say(f"skipped {path}/{member}")
                results = self._import_together(sources.find_unpacked(unpacked), unpacked.shown)
        except BadInput as error:
            self._fail(path.resolve(), str(error))
            return
        if all(isinstance(result, OtherJson) for result in results):
            self._fail(path.resolve(), f"{path}: the archive has no trace, profile or dump")
        else:
            self._failed.pop(path.resolve(), None)

    def _import_together(
        self, found: list[Source], shown: _Shown = str
    ) -> list[Summary | BadInput]:
        """Imports the files whose events are in no other, and warns if their ranks are in doubt."""
        for path, other in (covered := sources.covered(found)).items():
            console.say(shown(f"skipped {path}: its events are in {other}"))
        chosen = [source for source in found if source.path not in covered]
        done = list(self._import(chosen, self.parallel, shown))
        unplaced = {
            folders.root(source.path)
            for source, result in done
            if isinstance(result, Summary) and source.rank is None and result.rank == 0
            if folders.step(source.path) is None
        }
        if len({root.parent for root in unplaced}) < len(unplaced) and self.rank is None:
            console.say(
                f"warning: {len(unplaced)} folders name no rank, and are all rank 0; if they are"
                " ranks, name them rank0, rank1 and so on, or import each with --rank"
            )
        return [result for _, result in done]

    def _import(
        self, found: list[Source], parallel: int | None, shown: _Shown = str
    ) -> Iterator[tuple[Source, Summary | BadInput]]:
        found = [replace(source, given_rank=self.rank) for source in found]
        for source, result in import_all(self.settings, found, self.job, self.attempt, parallel):
            name = shown(source.path)
            path = Path(name).resolve()
            if isinstance(result, Summary):
                self._imported.add(path)
                skipped = "".join(f"; skipped {n:,} {what}" for what, n in result.skipped.items())
                told = f"{name}: rank {result.rank}, {result.events:,} events{skipped}"
                if result.events or not source.before:
                    print(console.printable(told), flush=True)
                if result.warning:
                    console.say(f"warning: {name}: {result.warning}")
                if result.fault:
                    self._fail(path, f"{shown(result.fault)}; the records before that are imported")
                else:
                    self._failed.pop(path, None)
            elif isinstance(result, OtherJson) and not source.named:
                console.say(f"skipped {shown(result)}")
                self._failed.pop(path, None)
            else:
                self._fail(path, shown(result))
            yield source, result

    def _fail(self, path: Path, message: str) -> None:
        if self._failed.get(path) != message:
            console.say(message)
        self._failed[path] = message
