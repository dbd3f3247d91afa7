"""The paths of the store's files, relative to its root, and the version of their format."""

import hashlib
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import quote

from ticktrace_schemas.errors import BadInput

FORMAT_VERSION = 1
_MAX_FOLDER_CHARACTERS = 200
_HASH_CHARACTERS = 16
_EXPIRED = "expired"
_DATA_FILE = re.compile(rf"([0-9]+)-(?:([0-9]+|{_EXPIRED})-)?([0-9]+)\.parquet")
_TRACE_FILE = re.compile(r"[0-9]+-[0-9]+\.(json|pftrace)\.gz")


class Table(StrEnum):
    """The tables that are chains of data files, by the names of their folders."""

    EVENTS = "events"
    STEPS = "steps"  # a row for each step of each trainer
    EVIDENCE = "evidence"  # a copy of the few events that diagnosis reads beside those rows


class JobFolder(str):
    """The name of a job's folder. It can be passed as a job whose own name is not known."""


# Each has a folder for each job.
JOB_PARENTS = (*Table, "incidents", "streams", "traces", "heads")


class DataFile(NamedTuple):
    """One of a table's files, by the commits that it stands for. Those are numbered from 1.

    A sink writes a file for each commit, and compaction one for many. A file whose `first` is 0 has
    no rows: it says that all commits up to its `last` have expired.
    """

    partition: int
    first: int
    last: int

    @classmethod
    def of_commit(cls, partition: int, number: int) -> "DataFile":
        """Returns the file of one commit."""
        return cls(partition, number, number)

    @property
    def is_expiry_mark(self) -> bool:
        """Whether it stands for commits that have expired."""
        return self.first == 0

    @property
    def name(self) -> str:
        """Its name in its folder."""
        numbers = f"{self.last:08d}"
        if self.is_expiry_mark:
            numbers = f"{_EXPIRED}-{numbers}"
        elif self.first != self.last:
            numbers = f"{self.first:08d}-{numbers}"
        return f"{self.partition:04d}-{numbers}.parquet"

    def includes(self, other: "DataFile") -> bool:
        """Whether it stands for all the commits of another file of its partition."""
        return self.first <= other.first and other.last <= self.last


def job_folder(job: str) -> str:
    """Percent-encodes a job's name as a folder's. A long one is cut, and ends with a hash.

    Dots are encoded too, and so is a leading underscore, which would hide the folder from pyarrow.
    """
    if isinstance(job, JobFolder):
        return job
    folder = re.sub(r"[.~]|^_", lambda match: f"%{ord(match[0]):02X}", quote(job, safe=""))
    if len(folder) <= _MAX_FOLDER_CHARACTERS:
        return folder
    suffix = "~" + hashlib.sha256(job.encode()).hexdigest()[:_HASH_CHARACTERS]
    return folder[: _MAX_FOLDER_CHARACTERS - len(suffix)] + suffix


def data_folder(job: str, table: Table = Table.EVENTS) -> str:
    """Returns the folder of a job's data files."""
    return f"{table}/{job_folder(job)}"


def parse_data_files(names: Iterable[str]) -> list[DataFile]:
    """Picks the data files out of a folder's names."""
    files = []
    for match in filter(None, map(_DATA_FILE.fullmatch, names)):
        partition, first, last = match.groups()
        first_number = 0 if first == _EXPIRED else int(first or last)
        file = DataFile(int(partition), first_number, int(last))
        if file.name == match[0] and file.first <= file.last:
            files.append(file)
    return files


def heads_folder(job: str) -> str:
    """Returns the folder whose names tell the newest commit of each of a job's chains."""
    return f"heads/{job_folder(job)}"


def traces_folder(job: str) -> str:
    """Returns the folder of a job's rolling trace files."""
    return f"traces/{job_folder(job)}"


def trace_file(job: str, partition: int, number: int, suffix: str) -> str:
    """Returns the path of the trace file that is made from one commit."""
    return f"{traces_folder(job)}/{partition:04d}-{number:08d}{suffix}"


def is_trace_file(name: str) -> bool:
    """Whether a file in the traces folder is named like those that the sink writes."""
    return bool(_TRACE_FILE.fullmatch(name))


def incidents_folder(job: str) -> str:
    """Returns the folder of a job's incidents."""
    return f"incidents/{job_folder(job)}"


def streams_folder(job: str) -> str:
    """Returns the folder of a job's heartbeats."""
    return f"streams/{job_folder(job)}"


def check_version(content: dict[str, Any], location: str) -> None:
    """Raises BadInput, naming `location`, for a footer or heartbeat file of a later format."""
    if content["version"] > FORMAT_VERSION:
        raise BadInput(f"{location}: store format {content['version']} needs a newer ticktrace")
