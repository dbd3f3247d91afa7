"""The paths of the store's files, relative to its root, and the version of their format."""

import hashlib
import re
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import quote

from ticktrace_schemas.errors import BadInput

FORMAT_VERSION = 1
_MAX_FOLDER_CHARACTERS = 200
_HASH_CHARACTERS = 16
_DATA_FILE = re.compile(r"([0-9]+)-([0-9]+)\.parquet")
_TRACE_FILE = re.compile(r"[0-9]+-[0-9]+\.(json|pftrace)\.gz")


class Table(StrEnum):
    """The tables that are chains of data files, by the names of their folders."""

    EVENTS = "events"
    STEPS = "steps"  # a row for each step of each trainer
    EVIDENCE = "evidence"  # a copy of the few events that diagnosis reads beside those rows


class JobFolder(str):
    """The name of a job's folder. It can be passed as a job whose own name is not known."""


class DataFileId(NamedTuple):
    """Identifies one of a job's data files."""

    partition: int
    number: int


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


def data_file(job: str, partition: int, number: int, table: Table = Table.EVENTS) -> str:
    """Returns the path of one Parquet file."""
    return f"{data_folder(job, table)}/{partition:04d}-{number:08d}.parquet"


def parse_data_files(names: list[str]) -> list[DataFileId]:
    """Picks the data files out of a folder's names, and sorts them by partition and number."""
    matches = map(_DATA_FILE.fullmatch, names)
    return sorted(DataFileId(int(match[1]), int(match[2])) for match in matches if match)


def claims_folder(job: str) -> str:
    """Returns the folder in which writers claim the number of the data file they are creating."""
    return f"claims/{job_folder(job)}"


def claim_prefix(partition: int, number: int, table: Table = Table.EVENTS) -> str:
    """Returns how the name of every claim on this data file begins."""
    prefix = f"{partition:04d}-{number:08d}-"
    return prefix if table == Table.EVENTS else f"{table}-{prefix}"


def traces_folder(job: str) -> str:
    """Returns the folder of a job's rolling trace files."""
    return f"traces/{job_folder(job)}"


def trace_file(job: str, partition: int, number: int, suffix: str) -> str:
    """Returns the path of the trace file that is made from one data file."""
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
