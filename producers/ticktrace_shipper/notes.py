"""Reads a process's notes, which `ticktrace/_shared/notes_file.py` describes."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ticktrace._shared import frames, notes_file

_MAX_BYTES = 1 << 20
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)

_Tick = Annotated[int, msgspec.Meta(ge=0)]


class Sample(msgspec.Struct):
    """Where the thread that trains stood at one moment."""

    tick: _Tick
    stack: list[str]
    completed: dict[str, int] = {}


class NotedException(msgspec.Struct):
    """The exception that ends the process."""

    tick: _Tick
    type: str
    message: str
    stack: list[str]
    kind: str
    left_span: bool = False
    details: dict[str, Any] = {}


class NotedExit(msgspec.Struct):
    """A call of `sys.exit` or `os._exit`."""

    tick: _Tick
    code: int
    stack: list[str]


class Notes(msgspec.Struct):
    """All that a process has noted."""

    version: int = notes_file.FORMAT_VERSION
    thread: int = 0
    sample: Sample | None = None
    exception: NotedException | None = None
    exit: NotedExit | None = None
    dumped_stack: list[str] = []  # from faulthandler's dump, which is newer than the rest


def read(path: Path) -> Notes | None:
    """Returns the notes, or None if there are none, or they are being written, or are too new."""
    with suppress(OSError, msgspec.DecodeError, UnicodeError), path.open("rb") as file:
        line, _, dump = file.read(_MAX_BYTES).partition(b"\n")
        notes = msgspec.json.decode(line, type=Notes)
        if notes.version == notes_file.FORMAT_VERSION:
            # faulthandler writes ASCII, and escapes every other character.
            notes.dumped_stack = _stack_in(dump.decode("unicode_escape", "replace"), notes.thread)
            return notes
    return None


def _stack_in(dump: str, training_thread: int) -> list[str]:
    """Returns the stack of the thread that has crashed, or else of the one that trains."""
    stacks = {}
    for heading, thread, lines in _THREAD.findall(dump):
        stack = [frames.describe(name, file, line) for file, line, name in _FRAME.findall(lines)]
        stacks[heading if heading == "Current thread" else int(thread, 16)] = stack
    return frames.shorten(stacks.get("Current thread") or stacks.get(training_thread, []))
