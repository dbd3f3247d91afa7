"""The processes and threads of an imported file, with their names and sort order."""

from typing import Any, NamedTuple

import numpy as np

from ticktrace_importers.values import to_id, to_int, to_text
from ticktrace_schemas import rows
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array

# Chrome's metadata events that are used, each with the argument that holds its value.
_METADATA_ARGUMENT = {
    "process_name": "name",
    "process_labels": "labels",
    "process_sort_index": "sort_index",
    "thread_name": "name",
    "thread_sort_index": "sort_index",
}
_WHOLE_PROCESS = 0  # the tid under which a process's own metadata is kept
_MIN_SORT_INDEX = -(1 << 31)
_MAX_SORT_INDEX = (1 << 31) - 1


class _ImportedThread(NamedTuple):
    """A thread's ids. Where the file has a name in place of an id, that name is kept too."""

    pid: int
    process_name: str
    tid: int
    thread_name: str


class ThreadTable:
    """Numbers a file's threads from 0 as they appear, and collects their metadata."""

    def __init__(self) -> None:
        self._threads: list[_ImportedThread] = []
        self._number_by_ids: dict[tuple[int, int], int] = {}  # "7" and 7 are one thread.
        self._number_by_raw_ids: dict[tuple[Any, Any], int] = {}  # a cache, by the file's spelling
        self._metadata: dict[tuple[str, int, int], Any] = {}  # by event name, pid and tid

    def number(self, raw_pid: Any, raw_tid: Any) -> int:
        """Returns the number of the thread with these ids, which may be any JSON values."""
        try:
            return self._number_by_raw_ids[raw_pid, raw_tid]
        except TypeError:  # An id is an array or an object.
            return self.number(to_text(raw_pid), to_text(raw_tid))
        except KeyError:
            pid, process_name = to_id(raw_pid)
            tid, thread_name = to_id(raw_tid)
            if (pid, tid) not in self._number_by_ids:
                self._number_by_ids[pid, tid] = len(self._threads)
                self._threads.append(_ImportedThread(pid, process_name, tid, thread_name))
            number = self._number_by_ids[pid, tid]
            self._number_by_raw_ids[raw_pid, raw_tid] = number
            return number

    def numbers(self, raw_pids: list[Any], raw_tids: list[Any]) -> list[int]:
        """Applies `number` to two columns, more quickly if all the threads are known."""
        try:
            raw_ids = zip(raw_pids, raw_tids, strict=True)
            return list(map(self._number_by_raw_ids.__getitem__, raw_ids))
        except (KeyError, TypeError):
            return list(map(self.number, raw_pids, raw_tids))

    def named(self, pid: int, process_name: str, tid: int | str, thread_name: str) -> int:
        """Returns a thread's number and names it, for a format with no metadata of its own.

        The ids are also the sort order, as MindSpore has it.
        """
        if (pid, tid) not in self._number_by_raw_ids:
            self.apply_metadata("process_name", pid, tid, {"name": process_name})
            self.apply_metadata("process_sort_index", pid, tid, {"sort_index": pid})
            self.apply_metadata("thread_name", pid, tid, {"name": thread_name})
            self.apply_metadata("thread_sort_index", pid, tid, {"sort_index": tid})
        return self.number(pid, tid)

    def apply_metadata(self, name: str, raw_pid: Any, raw_tid: Any, args: dict[str, Any]) -> bool:
        """Applies a Chrome metadata event. Returns False if its name is not a known one."""
        if name not in _METADATA_ARGUMENT:
            return False
        pid, _ = to_id(raw_pid)
        tid = to_id(raw_tid)[0] if name.startswith("thread") else _WHOLE_PROCESS
        self._metadata[name, pid, tid] = args.get(_METADATA_ARGUMENT[name])
        return True

    def to_rows(self, numbers: list[int], strings: StringTable) -> Array:
        """Returns the THREAD rows of these threads, and adds their names to `strings`."""
        return np.array([self._to_row(self._threads[n], strings) for n in numbers], rows.THREAD)

    def _to_row(self, thread: _ImportedThread, strings: StringTable) -> tuple[int, ...]:
        def of_process(name: str) -> Any:
            return self._metadata.get((name, thread.pid, _WHOLE_PROCESS))

        def of_thread(name: str) -> Any:
            return self._metadata.get((name, thread.pid, thread.tid))

        process_name = to_text(of_process("process_name")) or thread.process_name
        labels = to_text(of_process("process_labels"))
        if labels:
            process_name = f"{process_name} ({labels})".lstrip()
        thread_name = to_text(of_thread("thread_name")) or thread.thread_name
        return (
            thread.pid,
            thread.tid,
            _to_sort_index(of_process("process_sort_index")),
            _to_sort_index(of_thread("thread_sort_index")),
            0,  # the row of the batch's only stream
            strings(process_name),
            strings(thread_name),
        )


def _to_sort_index(value: Any) -> int:
    return min(max(to_int(value) or 0, _MIN_SORT_INDEX), _MAX_SORT_INDEX)
