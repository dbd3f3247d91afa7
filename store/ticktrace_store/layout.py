"""Where things are in the store, and the version of what is written there."""

import hashlib
import re
from typing import Any
from urllib.parse import quote

from ticktrace_schemas.errors import BadInput

FORMAT_VERSION = 1
_LONGEST_FOLDER = 200
_DATA_FILE = re.compile(r"([0-9]+)-([0-9]+)\.parquet")
_TRACE_FILE = re.compile(r"[0-9]+-[0-9]+\.(json|pftrace)\.gz")


class JobFolder(str):
    """Stands for a job whose name is known only as it is encoded."""


def job_folder(job: str) -> str:
    """Percent-encoded, and so are dots and a leading underscore, which hides it from pyarrow."""
    if isinstance(job, JobFolder):
        return job
    folder = re.sub(r"[.~]|^_", lambda match: f"%{ord(match[0]):02X}", quote(job, safe=""))
    if len(folder) > _LONGEST_FOLDER:
        return f"{folder[: _LONGEST_FOLDER - 17]}~{hashlib.sha256(job.encode()).hexdigest()[:16]}"
    return folder


def events_folder(job: str) -> str:
    return f"events/{job_folder(job)}"


def data_file(job: str, partition: int, number: int) -> str:
    return f"{events_folder(job)}/{partition:04d}-{number:08d}.parquet"


def claims_folder(job: str) -> str:
    return f"claims/{job_folder(job)}"


def claim_prefix(partition: int, number: int) -> str:
    return f"{partition:04d}-{number:08d}-"


def traces_folder(job: str) -> str:
    return f"traces/{job_folder(job)}"


def trace_file(job: str, partition: int, number: int, suffix: str) -> str:
    return f"{traces_folder(job)}/{partition:04d}-{number:08d}{suffix}"


def is_trace_file(name: str) -> bool:
    return bool(_TRACE_FILE.fullmatch(name))


def streams_folder(job: str) -> str:
    return f"streams/{job_folder(job)}"


def data_files(names: list[str]) -> list[tuple[int, int]]:
    """The (partition, number) of each data file among these names, in order."""
    return sorted((int(m[1]), int(m[2])) for m in map(_DATA_FILE.fullmatch, names) if m)


def check_version(content: dict[str, Any], where: str) -> None:
    if content["version"] > FORMAT_VERSION:
        raise BadInput(f"{where}: store format {content['version']} needs a newer ticktrace")
