"""Imports files side by side, each in a process of its own."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, MutableSequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from typing import Any

from ticktrace_cli import console
from ticktrace_importers.formats import Summary, import_file
from ticktrace_importers.sources import Source
from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport.log import Entry

_positions: MutableSequence[int] = []  # in a pool's process: how far each file has been read


def import_all(
    settings: Settings, sources: list[Source], job: str, attempt: str, parallel: int | None
) -> Iterator[tuple[Source, Summary | BadInput]]:
    """The results, in the order of the files."""
    total = sum(source.path.stat().st_size for source in sources if source.path.exists())
    processes = min(parallel or os.cpu_count() or 1, len(sources))
    with console.progress("Importing") as show:
        if processes <= 1:
            done = [0] * len(sources)
            for number, source in enumerate(sources):

                def progress(position: int, number: int = number) -> None:
                    done[number] = position
                    show(sum(done), total)

                yield source, _import_one(settings, source, job, attempt, progress)
            return
        context = multiprocessing.get_context("spawn")  # A fork would inherit the workers' locks.
        shared: Any = context.RawArray("q", len(sources))
        pool = ProcessPoolExecutor(processes, context, _share, (shared,))
        try:
            futures = [
                pool.submit(_import_in_pool, settings, source, job, attempt, number)
                for number, source in enumerate(sources)
            ]
            for source, future in zip(sources, futures, strict=True):
                while wait([future], timeout=0.1).not_done:
                    show(sum(shared), total)
                yield source, future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _share(positions: MutableSequence[int]) -> None:
    global _positions
    _positions = positions
    console.set_up_logging()


def _import_in_pool(
    settings: Settings, source: Source, job: str, attempt: str, number: int
) -> Summary | BadInput:
    return _import_one(
        settings, source, job, attempt, lambda at: _positions.__setitem__(number, at)
    )


def _import_one(
    settings: Settings, source: Source, job: str, attempt: str, progress: Callable[[int], None]
) -> Summary | BadInput:
    with closing(settings.open_log()) as log:
        partitions = log.partitions(Topic.RAW)

        def publish(batch: Batch) -> None:
            partition = int(batch.streams["id"][0]) % partitions
            log.append([Entry(Topic.RAW, partition, v) for v in codec.encode(Topic.RAW, batch)])

        try:
            return import_file(source, job, attempt, publish, progress)
        except BadInput as error:
            return error
