"""The topics, and which partition a record belongs to."""

import zlib
from enum import StrEnum


class Topic(StrEnum):
    RAW = "raw"
    HALVES = "halves"
    TIMELINE = "timeline"
    CONTROL = "control"
    DEAD_LETTERS = "dead-letters"


def partition_of(key: str, partitions: int) -> int:
    return zlib.crc32(key.encode("utf-8", "backslashreplace")) % partitions


def timeline_partition(job: str, rank: int, partitions: int) -> int:
    """Deals a job's ranks out evenly, and keeps a rank's loaders in the same trace file.

    The store drops repeats partition by partition, so this function can never change.
    """
    return (partition_of(job, partitions) + rank) % partitions
