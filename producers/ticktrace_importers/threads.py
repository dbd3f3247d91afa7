"""The processes and threads of an imported file, with their names and sort order."""

from typing import Any

import numpy as np

from ticktrace_importers.values import to_id, to_text, whole_number
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Strings
from ticktrace_schemas.rows import Array

_METADATA = {
    "process_name": "name",
    "process_labels": "labels",
    "process_sort_index": "sort_index",
    "thread_name": "name",
    "thread_sort_index": "sort_index",
}


class Threads:
    def __init__(self) -> None:
        self._as_written: dict[tuple[Any, Any], int] = {}
        self._numbers: dict[tuple[int, int], int] = {}  # "7" and 7 are one thread.
        self._ids: list[tuple[tuple[int, str], tuple[int, str]]] = []
        self._metadata: dict[tuple[str, int, int], Any] = {}

    def number(self, pid: Any, tid: Any) -> int:
        try:
            return self._as_written[pid, tid]
        except TypeError:  # an array or an object
            return self.number(to_text(pid), to_text(tid))
        except KeyError:
            process, thread = to_id(pid), to_id(tid)
            number = self._numbers.setdefault((process[0], thread[0]), len(self._ids))
            if number == len(self._ids):
                self._ids.append((process, thread))
            self._as_written[pid, tid] = number
            return number

    def numbers(self, pids: list[Any], tids: list[Any]) -> list[int]:
        try:
            return list(map(self._as_written.__getitem__, zip(pids, tids, strict=True)))
        except (KeyError, TypeError):
            return list(map(self.number, pids, tids))

    def named(self, pid: int, process: str, tid: int | str, thread: str) -> int:
        """For a format with no metadata of its own. Ids are the sort order, as MindSpore has it."""
        if (pid, tid) not in self._as_written:
            for what, name, order in (("process", process, pid), ("thread", thread, tid)):
                self.describe(f"{what}_name", pid, tid, {"name": name})
                self.describe(f"{what}_sort_index", pid, tid, {"sort_index": order})
        return self.number(pid, tid)

    def describe(self, name: str, pid: Any, tid: Any, args: dict[str, Any]) -> bool:
        """Takes a metadata event. False if it is of no known kind."""
        if name in _METADATA:
            thread = to_id(tid)[0] if name.startswith("thread") else 0
            self._metadata[name, to_id(pid)[0], thread] = args.get(_METADATA[name])
        return name in _METADATA

    def table(self, numbers: list[int], strings: Strings) -> Array:
        table, told = [], self._metadata.get
        for (pid, process), (tid, thread) in (self._ids[number] for number in numbers):
            process = to_text(told(("process_name", pid, 0))) or process
            if labels := to_text(told(("process_labels", pid, 0))):
                process = f"{process} ({labels})".lstrip()
            thread = to_text(told(("thread_name", pid, tid))) or thread
            orders = told(("process_sort_index", pid, 0)), told(("thread_sort_index", pid, tid))
            clipped = (min(max(whole_number(o) or 0, -(1 << 31)), (1 << 31) - 1) for o in orders)
            table.append((pid, tid, *clipped, 0, strings(process), strings(thread)))
        return np.array(table, rows.THREAD)
