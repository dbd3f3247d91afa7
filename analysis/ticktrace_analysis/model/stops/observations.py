"""What the shipper adds to a heartbeat: a process's stack, a signal it has caught, its end."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from ticktrace._shared import notes_file
from ticktrace_schemas.status import CAUGHT_SIGNAL, PROCESS_END, STACK_SAMPLE, OpenSpan

_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


class Observation(msgspec.Struct):
    """The arguments of one of the shipper's open spans."""

    at_ns: int = 0  # the span's start, or 0 if there is no such span


class StackSample(Observation):
    """Where a process stood at one moment."""

    stack: list[str] = []  # innermost first
    stopped: bool = False
    cpu_percent: int | None = None
    completed: dict[str, int] = {}  # by group: its last collective that the device has completed
    dump: bool = False  # It stands for an imported dump of Flight Recorder.


class CaughtSignal(Observation):
    """A signal to end, which the program has a handler for."""

    signal: str = ""
    from_parent: bool = False


class RaisedException(msgspec.Struct):
    """An exception that nothing has caught. `notes_file` has its kinds."""

    type: str
    message: str = ""
    stack: list[str] = []
    kind: str = ""
    left_span: bool = False  # It came out of the span that began last.
    details: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def is_from_peer(self) -> bool:
        """Whether a collective has raised it, since another rank was gone or did not come."""
        return self.kind in (notes_file.TIMEOUT, notes_file.CONNECTION)


class Ending(Observation):
    """How a process has ended. It is empty for the end of a script, and where nothing is known."""

    exception: RaisedException | None = None
    exit_code: int | None = None
    signal: str = ""
    from_parent: bool = False
    stack: list[str] = []  # of the exit's call, or of the crash
    oom_kills: dict[str, int] = {}  # around its death: in its "cgroup", or else on its "host"

    @property
    def has_crashed(self) -> bool:
        """Whether native code has failed."""
        return self.signal in _CRASH_SIGNALS


_SomeObservation = TypeVar("_SomeObservation", bound=Observation)
_NAMES = {StackSample: STACK_SAMPLE, CaughtSignal: CAUGHT_SIGNAL, Ending: PROCESS_END}
NAMES = frozenset(_NAMES.values())


def find(kind: type[_SomeObservation], open_spans: Iterable[OpenSpan]) -> _SomeObservation:
    """The observation of this kind among a process's open spans, or an empty one."""
    for span in open_spans:
        if span.name == _NAMES[kind]:
            try:
                found = msgspec.json.decode(span.args, type=kind)
            except (msgspec.DecodeError, RecursionError):
                break
            found.at_ns = span.start_ns
            return found
    return kind()
