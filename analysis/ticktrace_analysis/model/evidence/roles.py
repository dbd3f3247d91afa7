"""The processes that work for the trainers, such as those that generate, and their tasks."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import dictionary_codes, equals, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_analysis.model.parts import Part, classify
from ticktrace_schemas.rows import Array, EventFlag, positions_by_key
from ticktrace_schemas.status import OpenSpan, StreamStatus

_MAX_TASKS = 2_000_000  # that are kept of all processes together
_TASKS_PER_STEP = 100  # that are kept of one process


class Role(NamedTuple):
    """What a process says of itself in the arguments of a task."""

    name: str = "worker"
    number: int | None = None
    runs_model: bool = False


@dataclass
class Tasks:
    """The finished tasks of one process. Of a great many, the arrays have the latest."""

    count: int = 0
    total_ns: float = 0
    ends_ns: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    durations_ns: Array = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(frozen=True, eq=False)
class RoleProcess:
    """A process that does not train, with its place among those of its role."""

    role: str
    index: int
    runs_model: bool
    tasks: Tasks
    stream: StreamStatus
    has_namesake: bool = False  # as where each rank starts a worker of its own

    def __str__(self) -> str:
        name = f"{self.role} {self.index}"
        return f"{name} (pid {self.stream.pid})" if self.has_namesake else name

    @property
    def is_in_task(self) -> bool:
        """Whether it had a task open at its last heartbeat."""
        return not self.stream.has_ended and _open_task(self.stream) is not None

    @property
    def idle_ns(self) -> int:
        """The time to its last heartbeat from when a task last ended, or a span began."""
        last_end_ns = int(self.tasks.ends_ns.max(initial=self.stream.started_ns))
        starts_ns = [span.start_ns for span in self.stream.open_spans]
        return max(self.stream.seen_ns - max([last_end_ns, *starts_ns]), 0)


class Roles(EvidenceSource):
    """The spans named `task`, by their process."""

    takes = ("category", "role")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        # By stream.
        self._roles: dict[str, Role] = {}
        self._tasks: dict[str, Tasks] = {}

    def add(self, rows: pa.Table) -> None:
        rows = rows.filter(equals(rows["kind"], "span") & equals(rows["name"], "task"))
        stream_codes, streams = dictionary_codes(rows["stream"])
        args_codes, args = dictionary_codes(rows["args"])
        durations_ns = numbers(rows["duration_ns"])
        ends_ns = numbers(rows["start_ns"]) + durations_ns
        is_finished = numbers(rows["flags"]) & EventFlag.UNFINISHED == 0
        for code, own in positions_by_key(stream_codes).items():
            stream = streams[code].as_py()
            for text in args.take(np.unique(args_codes[own])).to_pylist():
                self._roles[stream] = _merged(self._roles.get(stream), _parse(text))
            finished = own[is_finished[own]]
            self._add_tasks(stream, ends_ns[finished], durations_ns[finished])

    def processes(self, streams: Iterable[StreamStatus]) -> list[RoleProcess]:
        """Those of these streams that have had a task, by role and index.

        Processes that have no index of their own are numbered by their start.
        """
        workers = [stream for stream in streams if stream.role == "worker"]
        unnumbered = Counter[str]()
        processes = []
        for stream in sorted(workers, key=lambda stream: (stream.started_ns, stream.stream)):
            role = self._roles.get(stream.stream)
            open_task = None if role else _open_task(stream)
            if open_task:
                role = _parse(open_task.args)
            if not role:
                continue
            index = role.number
            if index is None:
                index = unnumbered[role.name]
                unnumbered[role.name] += 1
            tasks = self._tasks.get(stream.stream) or Tasks()
            processes.append(RoleProcess(role.name, index, role.runs_model, tasks, stream))
        counts = Counter(map(str, processes))
        processes = [replace(each, has_namesake=counts[str(each)] > 1) for each in processes]
        return sorted(processes, key=lambda process: (process.role, process.index))

    def _add_tasks(self, stream: str, ends_ns: Array, durations_ns: Array) -> None:
        tasks = self._tasks.setdefault(stream, Tasks())
        tasks.count += len(ends_ns)
        tasks.total_ns += float(durations_ns.sum())
        room = min(_TASKS_PER_STEP * self.max_steps, _MAX_TASKS // len(self._tasks) + 1)
        tasks.ends_ns = np.concatenate([tasks.ends_ns, ends_ns])[-room:]
        tasks.durations_ns = np.concatenate([tasks.durations_ns, durations_ns])[-room:]


def _open_task(stream: StreamStatus) -> OpenSpan | None:
    for span in stream.open_spans:
        if classify(span.category, span.name)[0] == Part.TASK:
            return span
    return None


def _parse(args: str) -> Role:
    try:
        arguments = dict(json.loads(args))
    except (ValueError, TypeError, RecursionError):
        return Role()
    index = arguments.get("index")
    return Role(
        name=str(arguments.get("role", Role().name)),
        number=index if isinstance(index, int) else None,
        runs_model=arguments.get("model") is True,
    )


def _merged(known: Role | None, new: Role) -> Role:
    """A process is known to run a model only after its first, and may get its role's name then."""
    return known if known and known.runs_model and not new.runs_model else new
