"""Imports MindData's profiles of the input pipeline, as spans and the counters that `report` reads.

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
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import ZERO_TICK, EventRow, value_row
from ticktrace_importers.values import (
    BadValue,
    args_to_json,
    errors_at,
    get_count,
    get_field,
    get_list,
    to_count,
    to_text,
)
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import MINDDATA_CATEGORY, EventKind

TOP_LEVEL_KEYS = ("device_info", "time_stamp", "op_info", "sampling_interval")

_PID = 4
_NS_PER_US = 1000
_NS_PER_MS = 10**6
_MAX_NS = (1 << 61) - 1
_MAX_FILE_BYTES = 256 << 20

_HOST_QUEUE_COLUMNS = ("type", "kind or capacity", "batch", "ms or size", "time")
_DURATION_LINE = 0
_SIZE_LINE = 1
_SPAN_NAMES = ("get batch", "push batch", "batch")  # by the kind of a duration line
_GET_NEXT_COLUMNS = ("start", "end", "queue size")

_HOST_QUEUE_LINE = re.compile(r"\s*[01]([ \t]+\d+){3,4}[ \t]*(\n|$)")
_GET_NEXT_LINE = re.compile(r"^\s*GetNext\S*[ \t]+\d+[ \t]+\d+", re.MULTILINE | re.IGNORECASE)
_CSV_HEADER = re.compile(
    r"^(?=.*\boutput.queue.size\b)[^,;\t\n]*(?P<delimiter>[,;\t])", re.MULTILINE | re.IGNORECASE
)
_CSV_LIST_ITEM = re.compile(r"[^\s\[\],]+")


class _Operator(NamedTuple):
    """One stage of the input pipeline. If it has no output queue, it has no `queue_sizes`."""

    id: int
    type: str
    workers: int
    children: list[int]
    queue_capacity: int
    queue_sizes: list[int]


def read_text(path: Path, head: str, recording: ParsedFile) -> bool:
    """Reads a text file that begins with `head` into the recording. False if not MindData's."""
    if _HOST_QUEUE_LINE.match(head):
        read = _read_host_queue
    elif _GET_NEXT_LINE.search(head):
        read = _read_get_next
    elif _CSV_HEADER.search(head):
        read = _read_pipeline_csv
    else:
        return False
    text = files.read_text(path, _MAX_FILE_BYTES)
    recording.fingerprint = "\n".join(text.split()).encode()
    read(path, text, recording)
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)
    return True


def read_json(path: Path, fields: dict[str, Any], recording: ParsedFile) -> bool:
    """Reads a JSON file's top-level fields into the recording. False if it is not MindData's."""
    if get_field(fields, "device_info") is not None:
        _read_cpu_utilization(path, fields, recording)
    elif get_field(fields, "op_info") is not None:
        operators = [_operator_from_json(info) for info in get_list(fields, "op_info")]
        _add_queue_sizes(path, operators, get_count(fields, "sampling_interval"), recording)
    else:
        return False
    recording.origin_ns = calibration.origin_ns(path, recording.last_ns)
    return True


def _new_lines(path: Path, text: str, recording: ParsedFile) -> Iterator[tuple[str, list[str]]]:
    """Yields the words of each line that is not imported yet, after its place for an error."""
    for number, line in enumerate(text.split("\n"), 1):
        words = line.split()
        if words and recording.next_entry_is_new():
            yield f"{path}: line {number}", words


def _parse_numbers(
    place: str, words: list[str], columns: tuple[str, ...], min_count: int
) -> list[int]:
    if not min_count <= len(words) <= len(columns):
        raise BadInput(f"{place}: it has {len(words)} numbers, expected {', '.join(columns)}")
    with errors_at(place):
        return [to_count(column, word) for column, word in zip(columns, words, strict=False)]


def _read_host_queue(path: Path, text: str, recording: ParsedFile) -> None:
    """Reads `device_queue_profiling_N.txt`, in which a line has a duration or the queue's size.

    Old files have no times, so their batches are put 1 ms apart.
    """
    first_line = text.lstrip().partition("\n")[0]
    min_count = len(first_line.split())
    for place, words in _new_lines(path, text, recording):
        numbers = _parse_numbers(place, words, _HOST_QUEUE_COLUMNS, min_count)
        line_type, kind_or_capacity, batch, ms_or_size, *timestamp = numbers
        time_ms = timestamp[0] if timestamp else batch
        ns = _note_time(place, time_ms, _NS_PER_MS, recording)
        if line_type == _SIZE_LINE:
            _add_counter(recording, ns, ms_or_size, "host queue", {"capacity": kind_or_capacity})
        elif line_type == _DURATION_LINE and kind_or_capacity < len(_SPAN_NAMES):
            start_ns = ns - _note_time(place, ms_or_size, _NS_PER_MS, recording)
            _add_span(recording, start_ns, ns, _SPAN_NAMES[kind_or_capacity], {"batch": batch})
        else:
            raise BadInput(f"{place}: expected 0 and a kind from 0 to 2, or 1 and a capacity")


def _read_get_next(path: Path, text: str, recording: ParsedFile) -> None:
    """Reads the device's GetNext calls, each with the size of the queue that it found."""
    for place, (operator, *words) in _new_lines(path, text, recording):
        if not operator.lower().startswith("getnext"):
            recording.skipped["lines of other operators"] += 1
            continue
        start_us, end_us, queue_size = _parse_numbers(
            place, words, _GET_NEXT_COLUMNS, min_count=len(_GET_NEXT_COLUMNS)
        )
        start_ns = _note_time(place, start_us, _NS_PER_US, recording)
        end_ns = _note_time(place, end_us, _NS_PER_US, recording)
        _add_span(recording, start_ns, max(end_ns, start_ns), "GetNext", {})
        _add_counter(recording, start_ns, queue_size, "device queue", {})


def _read_cpu_utilization(path: Path, fields: dict[str, Any], recording: ParsedFile) -> None:
    """Reads how busy the CPU was. A sample ends at the next timestamp, as MindInsight has it."""
    idle_percents = get_list(get_field(fields, "device_info"), "idle_utilization")
    ends_ms = get_list(fields, "time_stamp")[1:]
    for end_ms, idle_percent in zip(ends_ms, idle_percents, strict=False):
        ns = _note_time(str(path), to_count("time_stamp", end_ms), _NS_PER_MS, recording)
        busy_percent = 100 - to_count("idle_utilization", idle_percent, maximum=100)
        if recording.next_entry_is_new():
            _add_counter(recording, ns, busy_percent, "cpu_busy_percent", {})


def _read_pipeline_csv(path: Path, text: str, recording: ParsedFile) -> None:
    """Reads the table of operators, whose header need not be the file's first line."""
    header = _CSV_HEADER.search(text)
    assert header
    lines_before_header = text.count("\n", 0, header.start())
    csv.field_size_limit(_MAX_FILE_BYTES)
    table = io.StringIO(text[header.start() :])
    reader = csv.reader(table, delimiter=header["delimiter"], skipinitialspace=True)
    columns = ["_".join(title.lower().split()) for title in next(reader)]
    min_cells = sum(1 for column in columns if column) - 1
    operators = []
    interval_ms = 0
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells):
            continue
        with errors_at(f"{path}: line {lines_before_header + reader.line_num}"):
            if len(cells) < min_cells:
                raise BadValue(columns[len(cells)], None, "a cell; the line is cut short")
            row = dict(zip(columns, cells, strict=False))
            operators.append(_operator_from_csv(row))
            interval_ms = get_count(row, "sample_interval")
    _add_queue_sizes(path, operators, interval_ms, recording)


def _operator_from_csv(row: dict[str, str]) -> _Operator:
    fields: dict[str, Any] = dict(row)
    fields["children"] = _CSV_LIST_ITEM.findall(row.get("children_id", ""))
    fields["size"] = _CSV_LIST_ITEM.findall(row.get("output_queue_size", ""))
    fields["length"] = row.get("output_queue_length")
    return _to_operator(fields)


def _operator_from_json(info: Any) -> _Operator:
    fields = {key: get_field(info, key) for key in ("op_id", "op_type", "num_workers", "children")}
    queue = get_field(get_field(info, "metrics"), "output_queue")
    fields["size"] = get_field(queue, "size")
    fields["length"] = get_field(queue, "length")
    return _to_operator(fields)


def _to_operator(fields: dict[str, Any]) -> _Operator:
    children = _get_counts(fields, "children")
    queue_sizes = _get_counts(fields, "size")
    return _Operator(
        id=get_count(fields, "op_id"),
        type=to_text(fields.get("op_type")),
        workers=get_count(fields, "num_workers"),
        children=children,
        queue_capacity=get_count(fields, "length") if queue_sizes else 0,
        queue_sizes=queue_sizes,
    )


def _get_counts(fields: dict[str, Any], name: str) -> list[int]:
    if not fields[name]:
        return []
    return [to_count(name, value) for value in get_list(fields, name)]


def _add_queue_sizes(
    path: Path, operators: list[_Operator], interval_ms: int, recording: ParsedFile
) -> None:
    """Adds a counter for each sample of each operator's output queue."""
    if not operators:
        raise BadInput(f"{path}: it has no operators")
    names = {operator.id: f"{operator.type}_{operator.id}" for operator in operators}
    times_ms = _read_sample_times_ms(path) or [0]
    sample_count = max(len(operator.queue_sizes) for operator in operators)
    for sample in range(sample_count):
        last_timed = min(sample, len(times_ms) - 1)
        time_ms = times_ms[last_timed] + (sample - last_timed) * interval_ms
        ns = _note_time(str(path), time_ms, _NS_PER_MS, recording)
        if not recording.next_entry_is_new():
            continue
        for operator in operators:
            if sample >= len(operator.queue_sizes):
                continue
            name = names[operator.id]
            args = {
                "operator": name,
                "id": operator.id,
                "children": operator.children,
                "capacity": operator.queue_capacity,
                "workers": operator.workers,
            }
            _add_counter(recording, ns, operator.queue_sizes[sample], f"{name} queue", args)


def _read_sample_times_ms(path: Path) -> list[int]:
    """Reads the times of the CPU's samples, if their file is beside this one.

    The queues' samples have no times of their own, but are taken together with those.
    """
    pattern = rf"minddata_cpu_utilization_{folders.rank(path)}\.json"
    cpu_path = folders.first_child(path.parent, pattern)
    if cpu_path:
        with suppress(BadInput, BadValue):
            timestamps = get_list(json_stream.load(cpu_path), "time_stamp")
            return [to_count("time_stamp", timestamp) for timestamp in timestamps]
    return []


def _note_time(place: str, value: int, unit_ns: int, recording: ParsedFile) -> int:
    """Converts a time to nanoseconds, and extends the recording to it."""
    ns = value * unit_ns
    if ns > _MAX_NS:
        raise BadInput(f"{place}: {value} is too late a time")
    recording.last_ns = max(recording.last_ns, ns)
    return ns


def _add_span(
    recording: ParsedFile, start_ns: int, end_ns: int, name: str, args: dict[str, Any]
) -> None:
    thread = recording.threads.named(_PID, "MindData", tid=name, thread_name=name)
    start = ZERO_TICK + start_ns
    end = ZERO_TICK + end_ns
    recording.spool.add(
        EventRow(EventKind.SPAN, start, end, thread, name, MINDDATA_CATEGORY, args_to_json(args))
    )


def _add_counter(
    recording: ParsedFile, ns: int, value: int, name: str, args: dict[str, Any]
) -> None:
    thread = recording.threads.named(_PID, "MindData", tid="queues", thread_name="queues")
    row = value_row(
        EventKind.COUNTER, ns, value, thread, name, MINDDATA_CATEGORY, args_to_json(args)
    )
    recording.spool.add(row)
