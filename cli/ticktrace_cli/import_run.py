"""One `ticktrace import`: what it reads, what it says of each file, and how it ends."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ticktrace_cli import console, wiring
from ticktrace_cli.importing import import_all
from ticktrace_cli.pipeline import Pipeline
from ticktrace_cli.settings import Settings
from ticktrace_cli.watching import Watch
from ticktrace_cli.workers import Signals
from ticktrace_importers import folders, sources
from ticktrace_importers.formats import OtherJson, Summary
from ticktrace_importers.sources import Source
from ticktrace_schemas.errors import BadInput, RetryLater

_POLL_SECONDS = 0.5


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
    def storing(self, files: wiring.TraceFiles, wait: bool, timeout: float) -> Iterator[None]:
        is_embedded = not self.settings.brokers
        with closing(Pipeline(self.settings, files, is_frugal=True)) as pipeline:
            yield
            if self._imported:
                pipeline.flush([self.job], wait or is_embedded, 1e9 if is_embedded else timeout)

    def once(self, paths: list[Path]) -> None:
        found = {path: sources.find(path) for path in paths}
        every = sorted((s for each in found.values() for s in each), key=lambda s: s.named)
        unique = list({source.path.resolve(): source for source in every}.values())
        for path, other in (covered := sources.covered(unique)).items():
            console.say(f"skipped {path}: its events are in {other}")
        chosen = [source for source in unique if source.path not in covered]
        unplaced = {
            folders.root(source.path)
            for source, result in self._import(chosen, self.parallel)
            if isinstance(result, Summary) and source.rank is None and result.rank == 0
            if folders.step(source.path) is None
        }
        if len({root.parent for root in unplaced}) < len(unplaced) and self.rank is None:
            console.say(
                f"warning: {len(unplaced)} folders name no rank, and are all rank 0; if they are"
                " ranks, name them rank0, rank1 and so on, or import each with --rank"
            )
        told = self._imported | self._failed.keys()
        for path, each in found.items():
            if not any(source.path.resolve() in told for source in each):
                self._fail(path, f"{path}: the folder has no trace, profile or dump")

    def follow(self, paths: list[Path]) -> None:
        """A folder need not be there yet."""
        if file := next((path for path in paths if path.is_file()), None):
            raise BadInput(f"{file}: --follow takes folders")
        settings, signals = self.settings, Signals()
        key = repr((self.job, self.attempt, self.rank, settings.brokers, settings.prefix))
        name = hashlib.sha256((key + repr(sorted(p.resolve() for p in paths))).encode()).hexdigest()
        watch = Watch(paths, settings.data_dir / "follow" / f"{name[:16]}.json")
        while not signals.have_come:
            began = time.monotonic()
            try:
                for source, result in self._import(watch.due(), self.parallel or 1):
                    position = result.position if isinstance(result, Summary) else None
                    watch.note(source, position, source.path.resolve() not in self._failed)
            except RetryLater as error:
                console.say(f"{error}; trying again")
            time.sleep(min(max(time.monotonic() - began, _POLL_SECONDS), 10 * _POLL_SECONDS))

    def raise_if_any_failed(self) -> None:
        if self._failed:
            count = len(self._imported | self._failed.keys())
            whole = " whole" * bool(self._imported & self._failed.keys())
            raise BadInput(f"{len(self._failed)} of {count} files were not imported{whole}")

    def _import(
        self, found: list[Source], parallel: int | None
    ) -> Iterator[tuple[Source, Summary | BadInput]]:
        found = [replace(source, given_rank=self.rank) for source in found]
        for source, result in import_all(self.settings, found, self.job, self.attempt, parallel):
            path = source.path.resolve()
            if isinstance(result, Summary):
                self._imported.add(path)
                skipped = "".join(f"; skipped {n:,} {what}" for what, n in result.skipped.items())
                told = f"{source.path}: rank {result.rank}, {result.events:,} events{skipped}"
                if result.events or not source.before:
                    print(console.printable(told), flush=True)
                if result.warning:
                    console.say(f"warning: {source.path}: {result.warning}")
                if result.fault:
                    self._fail(path, f"{result.fault}; the records before that are imported")
                else:
                    self._failed.pop(path, None)
            elif isinstance(result, OtherJson) and not source.named:
                console.say(f"skipped {result}")
                self._failed.pop(path, None)
            else:
                self._fail(path, str(result))
            yield source, result

    def _fail(self, path: Path, message: str) -> None:
        if self._failed.get(path) != message:
            console.say(message)
        self._failed[path] = message
