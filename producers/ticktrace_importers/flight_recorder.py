"""Imports a dump of PyTorch's Flight Recorder: a span for each operation, then one for the dump."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ticktrace_importers import (
    flight_dump,
    flight_groups,
    flight_tensors,
    folders,
    plain_pickle,
)
from ticktrace_importers.flight_dump import Dump, Frame
from ticktrace_importers.flight_groups import WORLD
from ticktrace_importers.flight_operations import MESSAGES, Operation, operations
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.sources import SourceFile
from ticktrace_importers.spool import ZERO_TICK, EventRow
from ticktrace_importers.values import MAX_ARGS_CHARACTERS, to_json, to_text
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import EventFlag, EventKind
from ticktrace_schemas.status import STACK_SAMPLE

_PID = 6
_MAX_FRAMES = 32
_MAX_FRAME_CHARACTERS = 300
_MAX_TOTAL_CHARACTERS = 512 << 20  # Each span repeats its group's ranks.
_MAX_NEIGHBOURS = 16
_RANKED_NAME = re.compile(
    r"(?P<prefix>.*?)(?<![0-9])(?P<rank>[0-9]{1,9})(?P<suffix>(?:\.[a-z]+)*)", re.IGNORECASE
)
_PEERS = re.compile(r" [0-9]{1,9}(?:->|<-)(?P<peer>[0-9]{1,9})$")


def read_pickle(source: SourceFile, recording: ParsedFile) -> None:
    """Reads a pickled dump into the recording."""
    data = flight_dump.read_pickle(source.path)
    recording.fingerprint = hashlib.sha256(data).digest()
    read(source, plain_pickle.load(data, str(source.path)), recording)


def read(source: SourceFile, fields: Any, recording: ParsedFile) -> None:
    """Reads the decoded content of a dump into the recording."""
    path = source.path
    dump = flight_dump.parse(path, fields)
    members = flight_groups.read_members(path, dump)
    distinct_groups = {id(ranks): ranks for ranks in members.values()}.values()
    all_ranks = set[int]().union(*distinct_groups)
    recording.rank = _rank(source, all_ranks)
    recording.world_size = max(all_ranks, default=-1) + 1
    recording.is_trainer = True
    thread = recording.threads.named(_PID, "Flight Recorder", _PID, "collectives")

    def add(name: str, category: str, ns: int, length_ns: int, args: str, flags: int) -> None:
        recording.last_ns = max(recording.last_ns, ns + length_ns)
        if recording.next_entry_is_new():
            start = ZERO_TICK + ns
            end = start + length_ns
            row = EventRow(EventKind.SPAN, start, end, thread, name, category, args, flags=flags)
            recording.spool.add(row)

    arguments = _Arguments(path, recording.rank, members)
    found = operations(dump)
    last_positions = {arguments.group(operation)[0]: operation.position for operation in found}
    ends_a_group = set(last_positions.values())
    for operation in found:
        has_stack = not operation.is_completed or operation.position in ends_a_group
        add(
            to_text(operation.name),
            "collective",
            ns=operation.entries[0].time_created_ns,
            length_ns=round((operation.duration_ms or 0) * 1e6),
            args=arguments.encode(operation, has_stack),
            flags=0 if operation.is_completed else EventFlag.UNFINISHED,
        )

    summary = to_json({"dump": True, "completed": flight_groups.last_completed(dump)})
    if len(summary) > MAX_ARGS_CHARACTERS:
        raise BadInput(f"{path}: pg_status: it has too many groups ({len(dump.pg_status):,})")
    flags = EventFlag.UNFINISHED | EventFlag.RANGE
    add(STACK_SAMPLE, "ticktrace", _dump_time_ns(path, dump), 0, summary, flags)


def _rank(source: SourceFile, all_ranks: set[int]) -> int:
    """Returns the dump's rank, which its content does not give. Raises BadInput."""
    match = _RANKED_NAME.fullmatch(source.path.name)
    rank = source.rank_override
    if rank is None:
        rank = int(match["rank"]) if match else source.rank
    way_out = "end the file's name with its rank, as in trace_3, or import it with --rank"
    if rank is None:
        raise BadInput(
            f"{source.path}: a Flight Recorder dump does not hold its rank, and neither its name"
            f" nor its folder gives one; {way_out}"
        )
    if all_ranks and rank not in all_ranks:
        raise BadInput(f"{source.path}: rank {rank} is in none of the dump's groups; {way_out}")
    return rank


def _dump_time_ns(path: Path, dump: Dump) -> int:
    """Returns the last entry's time. A dump with no entries has no time, and borrows one."""
    if dump.entries:
        return dump.entries[-1].time_created_ns
    for neighbour in _neighbours(path):
        with suppress(BadInput):  # Its own import reports that.
            entries = flight_dump.load(neighbour).entries
            if entries:
                return entries[-1].time_created_ns
    return min(max(path.stat().st_mtime_ns, 0), 1 << 62)


def _neighbours(path: Path) -> list[Path]:
    """Returns some files beside a dump whose names differ only in the rank, spread over all."""
    match = _RANKED_NAME.fullmatch(path.name)
    if not match:
        return []
    pattern = f"{re.escape(match['prefix'])}[0-9]+{re.escape(match['suffix'])}"
    others = [other for other in folders.children(path.parent, pattern) if other != path]
    return others[:: len(others) // _MAX_NEIGHBOURS + 1]


class _Arguments:
    """Makes the arguments of one dump's spans."""

    def __init__(self, path: Path, rank: int, members: dict[str, list[int]]) -> None:
        self._path = path
        self._rank = rank
        self._members = members
        self._sorted_members: dict[str, list[int] | None] = {}
        self._total_characters = 0

    def group(self, operation: Operation) -> tuple[str, list[int] | None]:
        """Returns the name of an operation's group, and its sorted ranks if they are known."""
        key, description = operation.entries[0].process_group
        name = flight_groups.display_name(key, description)
        if operation.name not in MESSAGES:
            return name, self._listed_ranks(key)
        peer = self._peer(operation, is_in_world=name == WORLD)
        ends = [str(self._rank), "?" if peer is None else str(peer)]
        sender, receiver = ends if operation.name == "send" else reversed(ends)
        return f"{name} {sender}>{receiver}", None if peer is None else sorted([self._rank, peer])

    def encode(self, operation: Operation, has_stack: bool) -> str:
        """Returns an operation's arguments as JSON."""
        entry = operation.entries[0]
        name, ranks = self.group(operation)
        args: dict[str, Any] = {"group": name}
        if operation.name not in MESSAGES:
            args["seq"] = entry.collective_seq_id
        args |= flight_tensors.describe(operation)
        if flight_groups.has_messages(entry):
            args["has_messages"] = True
        if has_stack and entry.frames:
            args["stack"] = self._stack(operation)
        if name == WORLD:
            args["ranks"] = None
        elif ranks:
            args["ranks"] = ranks
        text = to_json(args)
        self._total_characters += len(text)
        if self._total_characters > _MAX_TOTAL_CHARACTERS:
            raise BadInput(
                f"{self._path}: entries[{operation.position}]: the spans' arguments have over"
                f" {_MAX_TOTAL_CHARACTERS >> 20} Mi characters"
            )
        return text

    def _listed_ranks(self, key: str) -> list[int] | None:
        """Returns a group's sorted ranks, unless they are unknown or too many for an argument."""
        if key not in self._sorted_members:
            ranks = self._members.get(key, []) if key else []
            fits = len(ranks) < MAX_ARGS_CHARACTERS and len(to_json(ranks)) < MAX_ARGS_CHARACTERS
            self._sorted_members[key] = sorted(ranks) if ranks and fits else None
        return self._sorted_members[key]

    def _peer(self, operation: Operation, is_in_world: bool) -> int | None:
        """Returns the global rank at a message's other end. Its name has the rank in the group."""
        entry = operation.entries[0]
        match = _PEERS.search(entry.profiling_name)
        if not match:
            return None
        index = int(match["peer"])
        if is_in_world:
            return index
        ranks = self._members.get(entry.process_group[0], [])
        return ranks[index] if index < len(ranks) else None

    def _stack(self, operation: Operation) -> list[str]:
        frames = operation.entries[0].frames
        innermost = frames[:_MAX_FRAMES] if type(frames) is list else frames
        place = f"entries[{operation.position}].frames"
        checked = flight_dump.convert(self._path, innermost, list[Frame], place)
        return [_format_frame(frame) for frame in checked]


def _format_frame(frame: Frame) -> str:
    """Keeps the end of a long path, which says more than its beginning."""
    name = frame.name[: _MAX_FRAME_CHARACTERS // 3]
    filename = frame.filename[-(_MAX_FRAME_CHARACTERS - len(name)) :]
    return f"{name} ({filename}:{frame.line})"
