"""Imports files side by side, each in a process of its own."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, MutableSequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from ticktrace_importers.formats import ImportSummary, import_file
from ticktrace_importers.sources import SourceFile
from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log, LogEntry

ImportResult = ImportSummary | BadInput

_bytes_read: MutableSequence[int] = []  # in a pool's process: of each file, shared with the parent


class Destination(NamedTuple):
    """Where imported events go. It is sent to other processes, so it has to be picklable."""

    open_log: Callable[[], Log]
    job: str
    attempt: str


def import_all(
    sources: list[SourceFile],
    destination: Destination,
    max_processes: int | None,
    progress: Callable[[int, int], None],
) -> Iterator[tuple[SourceFile, ImportResult]]:
    """Each file with its result, in order. `progress` gets the bytes read, and the total."""
    total = sum(source.path.stat().st_size for source in sources if source.path.exists())
    processes = min(max_processes or os.cpu_count() or 1, len(sources))

    def show(bytes_read: MutableSequence[int]) -> None:
        progress(sum(bytes_read), total)

    if processes <= 1:
        return _import_here(sources, destination, show)
    return _import_in_pool(sources, destination, processes, show)


def _import_here(
    sources: list[SourceFile],
    destination: Destination,
    show: Callable[[MutableSequence[int]], None],
) -> Iterator[tuple[SourceFile, ImportResult]]:
    bytes_read = [0] * len(sources)

    def note(index: int, position: int) -> None:
        bytes_read[index] = position
        show(bytes_read)

    for index, source in enumerate(sources):
        yield source, _import_one(source, destination, partial(note, index))


def _import_in_pool(
    sources: list[SourceFile],
    destination: Destination,
    processes: int,
    show: Callable[[MutableSequence[int]], None],
) -> Iterator[tuple[SourceFile, ImportResult]]:
    context = multiprocessing.get_context("spawn")  # A fork would inherit the workers' locks.
    bytes_read: Any = context.RawArray("q", len(sources))
    pool = ProcessPoolExecutor(processes, context, _start_process, (bytes_read,))
    try:
        futures = [
            pool.submit(_import_one, source, destination, partial(_share_position, index))
            for index, source in enumerate(sources)
        ]
        for source, future in zip(sources, futures, strict=True):
            while wait([future], timeout=0.1).not_done:
                show(bytes_read)
            yield source, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process(bytes_read: MutableSequence[int]) -> None:
    global _bytes_read
    _bytes_read = bytes_read
    # Each failure of the Kafka client comes back as an exception, and is reported once from there.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def _share_position(index: int, position: int) -> None:
    _bytes_read[index] = position


def _import_one(
    source: SourceFile, destination: Destination, progress: Callable[[int], None]
) -> ImportResult:
    with closing(destination.open_log()) as log:
        partitions = log.partitions(Topic.RAW)

        def publish(batch: Batch) -> None:
            partition = int(batch.streams["id"][0]) % partitions
            values = codec.encode(Topic.RAW, batch)
            log.append([LogEntry(Topic.RAW, partition, value) for value in values])

        try:
            return import_file(source, destination.job, destination.attempt, publish, progress)
        except BadInput as error:
            return error
