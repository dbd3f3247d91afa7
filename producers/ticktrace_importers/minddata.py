"""MindData's profiles of the input pipeline, as spans and as the counters that `report` reads.

What MindData calls the device queue is on the host, and feeds the device: here it is the `host
queue`. The queue that GetNext reads is the `device queue`.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ticktrace_importers import calibration, files, folders, json_stream
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import ZERO_TICK, Row, valued
from ticktrace_importers.values import BadValue, count, field, listed, located, to_json, to_text
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import MINDDATA, Kind

# The top-level keys that are read from its JSON files.
FIELDS = ("device_info", "time_stamp", "op_info", "sampling_interval")
_PID, _MS, _LARGEST = 4, 10**6, 256 << 20
_WORK = ("get batch", "push batch", "batch")
_QUEUE_LINE = re.compile(r"\s*[01]([ \t]+\d+){3,4}[ \t]*(\n|$)")
_GET_NEXT_LINE = re.compile(r"^\s*GetNext\S*[ \t]+\d+[ \t]+\d+", re.MULTILINE | re.IGNORECASE)
_HEADER = re.compile(
    r"^(?=.*\boutput.queue.size\b)[^,;\t\n]*([,;\t])", re.MULTILINE | re.IGNORECASE
)


class _Operator(NamedTuple):
    id: int
    type: str
    workers: int
    children: list[int]
    capacity: int
    sizes: list[int]


def read_text(path: Path, head: str, recording: Recording) -> bool:
    """False if it is none of MindData's."""
    if _QUEUE_LINE.match(head):
        read = _queue
    elif _GET_NEXT_LINE.search(head):
        read = _get_next
    elif _HEADER.search(head):
        read = _table
    else:
        return False
    text = files.text(path, _LARGEST)
    recording.content = "\n".join(text.split()).encode()
    read(path, text, recording)
    return True


def read_json(path: Path, about: dict[str, Any], recording: Recording) -> bool:
    """False if it is none of MindData's."""
    if field(about, "device_info") is not None:
        _cpu(path, about, recording)
    elif field(about, "op_info") is not None:
        operators = [_from_json(each) for each in listed(about, "op_info")]
        _pipeline(path, operators, count(about, "sampling_interval"), recording)
    else:
        return False
    return True


def _lines(path: Path, text: str, recording: Recording) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if (words := line.split()) and recording.is_new():
            yield f"{path}: line {number}", words


def _numbers(place: str, words: list[str], names: list[str], least: int) -> list[int]:
    if not least <= len(words) <= len(names):
        raise BadInput(f"{place}: it has {len(words)} numbers, expected {', '.join(names)}")
    with located(place):
        return [count({name: word}, name) for name, word in zip(names, words, strict=False)]


def _queue(path: Path, text: str, recording: Recording) -> None:
    """Old files have no times, and their batches are put 1 ms apart."""
    names = ["type", "kind or capacity", "batch", "ms or size", "time"]
    least = len(text.lstrip().partition("\n")[0].split())
    for place, words in _lines(path, text, recording):
        is_size, extra, batch, value, *stamp = _numbers(place, words, names, least)
        ns = _ns(place, stamp[0] if stamp else batch, _MS, recording)
        if is_size > 1 or (not is_size and extra >= len(_WORK)):
            raise BadInput(f"{place}: expected 0 and a kind from 0 to 2, or 1 and a capacity")
        if is_size:
            _count(recording, ns, value, "host queue", {"capacity": extra})
        else:
            start = ns - _ns(place, value, _MS, recording)
            _span(recording, start, ns, _WORK[extra], {"batch": batch})
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)


def _get_next(path: Path, text: str, recording: Recording) -> None:
    for place, (name, *words) in _lines(path, text, recording):
        if not name.lower().startswith("getnext"):
            recording.skipped["lines of other operators"] += 1
            continue
        *times, size = _numbers(place, words, ["start", "end", "queue size"], 3)
        start, end = (_ns(place, us, 1000, recording) for us in times)
        _span(recording, start, max(end, start), "GetNext", {})
        _count(recording, start, size, "device queue", {})
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)


def _cpu(path: Path, about: dict[str, Any], recording: Recording) -> None:
    """As MindInsight reads it, a sample ends at the next time stamp."""
    idle = listed(field(about, "device_info"), "idle_utilization")
    stamps = listed(about, "time_stamp")[1:]
    for stamp, percent in zip(stamps, idle, strict=False):
        ns = _ns(str(path), count({"time_stamp": stamp}, "time_stamp"), _MS, recording)
        busy = 100 - count({"idle_utilization": percent}, "idle_utilization", 100)
        if recording.is_new():
            _count(recording, ns, busy, "cpu_busy_percent", {})
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)


def _from_json(about: Any) -> _Operator:
    queue = field(field(about, "metrics"), "output_queue")
    given = {key: field(about, key) for key in ("op_id", "op_type", "num_workers", "children")}
    return _operator(given | {"length": field(queue, "length"), "size": field(queue, "size")})


def _table(path: Path, text: str, recording: Recording) -> None:
    header = _HEADER.search(text)
    assert header
    csv.field_size_limit(_LARGEST)
    start = header.start()
    lines = csv.reader(io.StringIO(text[start:]), delimiter=header[1], skipinitialspace=True)
    names, operators, interval = ["_".join(n.lower().split()) for n in next(lines)], [], 0
    for cells in filter(lambda cells: any(map(str.strip, cells)), lines):
        with located(f"{path}: line {text.count(chr(10), 0, start) + lines.line_num}"):
            row = dict(zip(names, map(str.strip, cells), strict=False))
            if len(cells) < len(list(filter(None, names))) - 1:
                raise BadValue(names[len(cells)], None, "a cell; the line is cut short")
            lists = {"children": row.get("children_id"), "size": row.get("output_queue_size")}
            given = {k: re.findall(r"[^\s\[\],]+", v or "") for k, v in lists.items()}
            operators.append(_operator(row | given | {"length": row.get("output_queue_length")}))
            interval = count(row, "sample_interval")
    _pipeline(path, operators, interval, recording)


def _operator(given: dict[str, Any]) -> _Operator:
    """One without a queue has no sizes."""
    children, sizes = (
        [count({name: each}, name) for each in listed(given, name)] if given[name] else []
        for name in ("children", "size")
    )
    about = count(given, "op_id"), to_text(given.get("op_type")), count(given, "num_workers")
    return _Operator(*about, children, count(given, "length") if sizes else 0, sizes)


def _pipeline(path: Path, operators: list[_Operator], interval: int, recording: Recording) -> None:
    if not operators:
        raise BadInput(f"{path}: it has no operators")
    names = {each.id: f"{each.type}_{each.id}" for each in operators}
    stamps = _stamps(path) or [0]
    for sample in range(max((len(each.sizes) for each in operators), default=0)):
        last = min(sample, len(stamps) - 1)
        ns = _ns(str(path), stamps[last] + (sample - last) * interval, _MS, recording)
        for each in operators if recording.is_new() else ():
            about = {"operator": names[each.id], "id": each.id, "children": each.children}
            about |= {"capacity": each.capacity, "workers": each.workers}
            for size in each.sizes[sample : sample + 1]:
                _count(recording, ns, size, f"{names[each.id]} queue", about)
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)


def _stamps(path: Path) -> list[int]:
    """The queues' samples have no times, but are taken together with those of the CPU."""
    pattern = rf"minddata_cpu_utilization_{folders.rank(path)}\.json"
    with suppress(BadInput, BadValue):
        if cpu := folders.child(path.parent, pattern):
            return [count({"": each}, "") for each in listed(json_stream.load(cpu), "time_stamp")]
    return []


def _ns(place: str, value: int, unit_ns: int, recording: Recording) -> int:
    if (ns := value * unit_ns) >= 1 << 61:
        raise BadInput(f"{place}: {value} is too late a time")
    recording.last_ns = max(recording.last_ns, ns)
    return ns


def _span(recording: Recording, start: int, end: int, name: str, args: dict[str, Any]) -> None:
    thread = recording.threads.named(_PID, "MindData", name, name)
    times = ZERO_TICK + start, ZERO_TICK + end
    recording.rows.add(Row(Kind.SPAN, *times, thread, name, MINDDATA, to_json(args)))


def _count(recording: Recording, ns: int, value: int, name: str, args: dict[str, Any]) -> None:
    thread = recording.threads.named(_PID, "MindData", "queues", "queues")
    recording.rows.add(valued(Kind.COUNTER, ns, value, thread, name, MINDDATA, to_json(args)))
