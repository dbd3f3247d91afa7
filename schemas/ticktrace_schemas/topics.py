"""The topics, and which partition a record belongs to."""

import zlib
from enum import StrEnum


class Topic(StrEnum):
    """The topics of the log, by their names without the deployment's prefix."""

    RAW = "raw"  # events in counter ticks, from shippers and importers
    HALVES = "halves"  # the starts and ends of flows, on their way to `pair`
    TIMELINE = "timeline"  # events and flows in Unix nanoseconds
    STEPS = "steps"  # summaries of `timeline`, and the incidents of running jobs
    CONTROL = "control"  # capture requests, and the answers to flushes
    DEAD_LETTERS = "dead-letters"  # records that a stage could not handle


def partition_of(key: str, partitions: int) -> int:
    """Returns a key's partition, which is the same in every process."""
    return zlib.crc32(key.encode("utf-8", "backslashreplace")) % partitions


def timeline_partition(job: str, rank: int, partitions: int) -> int:
    """Returns the partition of `timeline` that a rank's events go to.

    It spreads a job's ranks evenly, and keeps a rank's loaders in the same trace file. The store
    drops repeats partition by partition, so this function can never change.
    """
    return (partition_of(job, partitions) + rank) % partitions
