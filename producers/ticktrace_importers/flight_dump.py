"""The content of a dump of PyTorch's Flight Recorder: how to recognise, load and check it."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ticktrace_importers import files, json_stream, plain_pickle
from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

TOP_LEVEL_KEYS = ("version", "pg_config", "pg_status", "entries")
MAX_PICKLE_BYTES = 64 << 20
MAX_ENTRIES = 200_000

_MAJOR_VERSION = 2
_HEAD_BYTES = 1 << 16
_VERSION = re.compile(r"([0-9]{1,9})\.[0-9]{1,9}")
_OWN_KEY = r"(?:pg_config|pg_status|collective_seq_id)"
_PICKLED_KEY = re.compile(rf"(?:X.\0\0\0|\x8c.){_OWN_KEY}".encode(), re.DOTALL)
_JSON_KEY = re.compile(rf'"{_OWN_KEY}"\s*:')

_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
_Name = Annotated[str, Meta(max_length=1000)]
_Shape = Annotated[list[_Count], Meta(max_length=64)]
Ranks = list[Annotated[int, Meta(ge=0, lt=(1 << 31) - 1)]]


class Frame(Struct):
    """One frame of the stack that launched an operation."""

    name: str
    filename: str
    line: Annotated[int, Meta(ge=-1, lt=1 << 62)]


class Entry(Struct):
    """One collective, send or receive."""

    process_group: tuple[_Name, _Name]  # its name and its description
    collective_seq_id: _Count
    profiling_name: _Name
    time_created_ns: _Count
    state: _Name
    retired: bool
    pg_id: _Count
    p2p_seq_id: _Count = 0
    op_id: _Count | None = None
    is_p2p: bool = False
    duration_ms: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    input_sizes: list[_Shape] = []
    input_dtypes: list[_Name] = []
    output_sizes: list[_Shape] = []
    output_dtypes: list[_Name] = []
    frames: Any = None  # Few entries' frames are used, so they are checked only then.

    @property
    def backend(self) -> str:
        """Such as "nccl" or "gloo", or "" if the name has none."""
        return self.profiling_name.rpartition(":")[0]

    @property
    def operation(self) -> str:
        """The back end's name for the operation, without a message's two ranks."""
        return self.profiling_name.rpartition(":")[2].partition(" ")[0]


class GroupConfig(Struct):
    """A process group of which the rank is a member."""

    ranks: str | Ranks  # PyTorch writes the list as a string.
    desc: _Name = ""


class GroupStatus(Struct):
    """How far a process group has come."""

    last_completed_collective: Annotated[int, Meta(ge=-1, lt=1 << 62)] = -1


class Dump(Struct):
    """What one rank has recorded."""

    pg_config: dict[_Name, GroupConfig] = {}  # by the group's name
    pg_status: dict[_Count, GroupStatus] = {}  # by `pg_id`, which each process counts by itself
    entries: Annotated[list[Entry], Meta(max_length=MAX_ENTRIES)] = []  # oldest first


def is_pickle(head: bytes) -> bool:
    """Whether these are the first bytes of a pickled dump."""
    return plain_pickle.starts_with_dict(head) and bool(_PICKLED_KEY.search(head))


def has_dump_keys(fields: dict[str, Any]) -> bool:
    """Whether these top-level fields of a JSON file are those of a dump."""
    return "pg_config" in fields or "pg_status" in fields


def are_pickle_and_json(first: Path, second: Path) -> bool:
    """Whether the first file begins as a pickled dump does, and the second as one in JSON."""
    try:
        if not is_pickle(files.read_head(first, _HEAD_BYTES)):
            return False
        text = encoding.decode(files.read_head(second, _HEAD_BYTES), errors="replace")
    except BadInput:  # Importing the file reports this.
        return False
    return bool(_JSON_KEY.search(text))


def read_pickle(path: Path) -> bytes:
    """Returns a pickled dump's bytes, after gunzipping. Raises BadInput if there are too many."""
    data = files.read_head(path, MAX_PICKLE_BYTES + 1)
    if len(data) > MAX_PICKLE_BYTES:
        raise BadInput(
            f"{path}: it has over {MAX_PICKLE_BYTES >> 20} MiB, the limit for a pickled dump;"
            " record with a smaller TORCH_NCCL_TRACE_BUFFER_SIZE"
        )
    return data


def load(path: Path) -> Dump:
    """Reads a dump in either form. Raises BadInput."""
    if is_pickle(files.read_head(path, _HEAD_BYTES)):
        return parse(path, plain_pickle.load(read_pickle(path), str(path)))
    return parse(path, json_stream.load(path))


def parse(path: Path, fields: Any) -> Dump:
    """Checks the decoded content of a dump. Raises BadInput with the place of a bad value."""
    version = fields.get("version") if type(fields) is dict else None
    match = _VERSION.fullmatch(version) if type(version) is str else None
    if not match:
        raise BadInput(f'{path}: "version" is missing or malformed, expected a text such as "2.10"')
    if int(match[1]) > _MAJOR_VERSION:
        raise BadInput(f"{path}: Flight Recorder format {version} needs a newer ticktrace")
    if int(match[1]) < _MAJOR_VERSION:
        raise BadInput(
            f"{path}: Flight Recorder format {version} is too old, expected 2.0 or later"
        )
    return convert(path, fields, Dump)


def convert(path: Path, value: Any, to_type: type[_T], place: str = "") -> _T:
    """Checks the value at `place` in a dump, and returns it as that type. Raises BadInput."""
    try:
        return msgspec.convert(value, to_type, strict=False)  # JSON has some numbers as strings.
    except msgspec.ValidationError as error:
        raise invalid_value(path, error, place) from None
    except UnicodeEncodeError as error:
        raise BadInput(f"{path}: {error.object[:60]!a} is not valid text") from None


def invalid_value(path: Path, error: msgspec.DecodeError, place: str) -> BadInput:
    """Words an error of msgspec as file, place and cause. `place` names the value it was given."""
    cause, _, inner_place = str(error).partition(" - at ")
    place = (place + inner_place.replace("`", "").replace("$", "")).lstrip(".")
    place = place.replace("key in .", "a key in ")
    cause = cause[:1].lower() + cause[1:]
    return BadInput(f"{path}: {place}: {cause}")
