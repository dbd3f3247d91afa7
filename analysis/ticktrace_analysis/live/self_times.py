"""Where one rank's time goes in a capture: each operator's, kernel's and frame's self time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import spans
from ticktrace_analysis.model.parts import Part, Trait, classify
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventKind

MAX_SPANS = 1_000_000

_FRAME = "python_function"
_FRAME_TID_OFFSET = 1 << 30  # The shipper moves a thread's frames to a track of their own.
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
# These ranges only name a stretch of time, and need not nest with calls.
_LABELS = ("user_annotation", "gpu_user_annotation", "Trace", "overhead", "cuda_sync")
_WAITS_FOR_DEVICE = ("cuda_runtime", "cuda_driver")
_AUTOGRAD = "autograd::engine::evaluate_function"
_BUILT_IN = "<built-in "
# Calls that wait for other ranks or for autograd's threads, and ticktrace's own.
_NO_WORK = re.compile(r"run_backward|^(c10d\w*|_c10d\w*)::|record_param_comms|(^|/)ticktrace/")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Code(NamedTuple):
    """Something that takes time, by a name that is the same in every process."""

    kind: str  # "operator", "kernel" or "frame"
    name: str


@dataclass(slots=True)
class _Call:
    start_ns: int
    end_ns: int
    category: str
    name: str


class RankProfile:
    """Gathers the spans of one trainer and of its capture, which come in any order."""

    def __init__(self) -> None:
        self.is_whole = True  # False if it has more spans than are held
        self.steps: set[int] = set()  # that the capture has
        self._calls: dict[tuple[int, int], list[_Call]] = defaultdict(list)  # by pid and tid
        self._waits: set[tuple[int, int]] = set()  # in which the trainer is blocked by other ranks
        self._step_tids: set[int] = set()
        self._texts: dict[str, str] = {}  # so that calls share them
        self._last_indexes: dict[int, int] = {}  # by stream, since a batch may come twice

    def add_trainer(self, batch: Batch, positions: Array) -> None:
        """Takes the events at these positions, which are the trainer's own."""
        table = spans.read(batch, _spans_among(batch, positions), lambda group: 0)
        self._step_tids.update(table["tid"][table["part"] == Part.STEP].tolist())
        blocks = table["traits"] & (Trait.ASYNC | Trait.ON_DEVICE) == 0
        waits = table.where((table["part"] >= Part.WORKER_WAIT) & blocks)
        self._waits.update(zip(waits["start"].tolist(), waits["end"].tolist(), strict=True))

    def add_capture(self, batch: Batch, positions: Array) -> None:
        """Takes the events at these positions, which are the profiler's."""
        positions = _spans_among(batch, positions)
        self.is_whole &= sum(map(len, self._calls.values())) + len(positions) <= MAX_SPANS
        if not self.is_whole:
            return
        self.steps.update(batch.events["step"].take(positions).tolist())
        threads = batch.threads[batch.events["thread"].take(positions)]
        columns = [batch.streams["id"][threads["stream"]], threads["pid"], threads["tid"]]
        for column in ("index", "start_ns", "duration_ns", "category", "name"):
            columns.append(batch.events[column].take(positions))
        texts = [self._texts.setdefault(text, text) for text in batch.strings]
        for row in zip(*(column.tolist() for column in columns), strict=True):
            stream, pid, tid, index, start_ns, duration_ns, category, name = row
            if index <= self._last_indexes.get(stream, -1) or texts[category] in _LABELS:
                continue
            self._last_indexes[stream] = index
            if texts[category] == _FRAME:
                tid -= _FRAME_TID_OFFSET
            call = _Call(start_ns, start_ns + duration_ns, texts[category], texts[name])
            self._calls[pid, tid].append(call)

    def self_ns(self) -> dict[Code, int]:
        """The time in each piece of code itself: not in its calls, and not waiting for ranks."""
        waits = _Waits(self._waits)
        totals: dict[Code, int] = defaultdict(int)
        for (_, tid), calls in self._calls.items():
            # The frames of other threads mostly wait for something to do.
            if tid not in self._step_tids and not any(_AUTOGRAD in call.name for call in calls):
                calls = [call for call in calls if call.category != _FRAME]
            for code, ns in _self_times(calls, waits):
                totals[code] += ns
        return {code: ns for code, ns in totals.items() if ns > 0 and _is_work(code)}


class _Waits:
    """Stretches of time, which may overlap."""

    def __init__(self, waits: set[tuple[int, int]]) -> None:
        starts, ends = np.array(sorted(waits | {(0, 0)}), np.int64).T
        self._ends = np.maximum.accumulate(ends)
        self._starts = np.maximum(starts, np.r_[0, self._ends[:-1]])
        self._totals = np.cumsum(self._ends - self._starts)

    def until(self, times_ns: Array) -> Array:
        """For each time, how long all waits before it have lasted."""
        last = (np.searchsorted(self._starts, times_ns, side="right") - 1).clip(min=0)
        return np.asarray(self._totals[last] - (self._ends[last] - times_ns).clip(min=0))


def _self_times(calls: list[_Call], waits: _Waits) -> Iterator[tuple[Code, int]]:
    """Yields the time of each of a thread's calls, and takes it away from its caller again."""
    calls.sort(key=lambda call: (call.start_ns, -call.end_ns))
    times_ns = np.array([(call.start_ns, call.end_ns) for call in calls], np.int64).reshape(-1, 2)
    working_ns = (times_ns - waits.until(times_ns)).tolist()  # a clock that stops in each wait
    stack: list[tuple[int, int, Code]] = []  # the open calls: their ends on both clocks, and code
    for call, (start_ns, end_ns) in zip(calls, working_ns, strict=True):
        if call.category in _ON_DEVICE:  # A device goes on while its host waits.
            yield Code("kernel", call.name), call.end_ns - call.start_ns
            continue
        while stack and stack[-1][0] <= call.start_ns:
            stack.pop()
        code = _code_of(call)
        wall_end_ns = call.end_ns
        if stack:
            callers_wall_end_ns, callers_end_ns, caller = stack[-1]
            wall_end_ns = min(wall_end_ns, callers_wall_end_ns)
            end_ns = min(end_ns, callers_end_ns)
            yield caller, start_ns - end_ns
            # The line that calls `sleep` or `read` says more than those names do.
            if caller.kind == "frame" and call.name.startswith(_BUILT_IN) and _is_work(code):
                code = caller
        yield code, end_ns - start_ns
        stack.append((wall_end_ns, end_ns, code))


def _code_of(call: _Call) -> Code:
    if call.category == _FRAME:
        return Code("frame", _ADDRESS.sub("", call.name))
    return Code("wait" if call.category in _WAITS_FOR_DEVICE else "operator", call.name)


def _is_work(code: Code) -> bool:
    if code.kind == "wait" or _NO_WORK.search(code.name):
        return False
    part, _ = classify("kernel" if code.kind == "kernel" else "", code.name)
    return part < Part.COLLECTIVE


def _spans_among(batch: Batch, positions: Array) -> Array:
    return np.asarray(positions[batch.events["kind"].take(positions) == EventKind.SPAN])
