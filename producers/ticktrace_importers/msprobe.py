"""Imports msprobe's `dump.json` and `debug.json` as probes.

Those files give an order and no times. So each step is drawn as a second, with its probes 1 µs
apart.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ticktrace_importers import folders, json_stream
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import value_row
from ticktrace_importers.values import (
    BadValue,
    args_to_json,
    errors_at,
    get_field,
    get_list,
    to_float,
    to_int,
    to_text,
)
from ticktrace_schemas.rows import NO_STEP, EventKind

TOP_LEVEL_KEYS = ("task", "framework", "level", "data")
STACK_FILE_PATTERN = r"stack\.json(\.gz)?"

_PID = 5
_TID = 1
_STEP_NS = 10**9
_PROBE_NS = 1000
_MAX_FRAMES = 32
_MAX_FRAME_CHARACTERS = 300
_STATISTICS = ("max", "min", "mean", "norm")
_RENAMED_KEYS: dict[object, object] = {"input_args": "input", "input_kwargs": "input"}
_NON_FINITE_NAMES = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_FRAME = re.compile(r"File (?P<file>.*), line (?P<line>\d+), in (?P<function>.*?),\s", re.DOTALL)

_Probe = tuple[float, dict[str, Any]]  # the event's value and its arguments


def read(path: Path, fields: dict[str, Any], recording: ParsedFile) -> bool:
    """Reads a file's top-level fields into the recording. False if it is not an msprobe dump."""
    if get_field(fields, "task") is None and get_field(fields, "framework") is None:
        return False
    data = get_field(fields, "data")
    if type(data) is not dict:
        return False

    step = folders.step(path)
    if step is None:
        step = NO_STEP
    recording.fingerprint += b"%d" % step  # Two steps may have the same values.
    recording.origin_ns = max(step, 0) * _STEP_NS
    stacks = _read_stacks(path)
    level = to_text(get_field(fields, "level"))
    thread = recording.threads.named(_PID, "msprobe", _TID, level)

    for operation, content in data.items():
        for name, leaf in _leaves(operation, content):
            with errors_at(f"{path}: {name}"):
                probe = _to_probe(leaf)
            if not probe or not recording.next_entry_is_new():
                continue
            value, args = probe
            if operation in stacks:
                args["stack"] = stacks[operation]
            ns = recording.entry_count * _PROBE_NS
            recording.last_ns = ns
            row = value_row(
                EventKind.PROBE, ns, value, thread, to_text(name), "probe", args_to_json(args), step
            )
            recording.spool.add(row)
    return True


def _leaves(name: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the tensors and scalars in a value.

    They are named as in msprobe's own comparison, such as `Functional.relu.0.forward.input.0`.
    """
    if type(value) is dict and type(get_field(value, "type")) is str:
        yield name, value
    elif type(value) in (dict, list):
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in items:
            yield from _leaves(f"{name}.{_RENAMED_KEYS.get(key, key)}", item)


def _to_probe(leaf: dict[str, Any]) -> _Probe | None:
    leaf = {key.lower(): value for key, value in leaf.items()}
    return _tensor_probe(leaf) if "shape" in leaf else _scalar_probe(leaf)


def _scalar_probe(leaf: dict[str, Any]) -> _Probe | None:
    """Makes the probe of a constant, or None if that is not a number."""
    number = to_float(leaf.get("value"))
    if number is None or leaf["type"].lower() == "str":
        return None
    args = _for_json({"max": number, "min": number, "mean": number, "norm": abs(number)})
    args["shape"] = []
    args["dtype"] = to_text(leaf["type"])
    # An infinite constant, as in a mask, is not a fault, so the event's value stays finite.
    value = abs(number) if math.isfinite(number) else 0.0
    return value, args


def _tensor_probe(leaf: dict[str, Any]) -> _Probe:
    """Makes the probe of a tensor. Its value is the norm, or else an extreme that is not finite."""
    shape = [to_int(size) for size in get_list(leaf, "shape")] if leaf["shape"] else []
    statistics = {
        name: _to_statistic(name, leaf[name]) for name in _STATISTICS if leaf.get(name) is not None
    }
    args = _for_json(statistics)
    args["shape"] = shape
    args["dtype"] = to_text(leaf.get("dtype"))
    if leaf.get("md5"):  # msprobe keeps a CRC-32 under that name.
        args["crc32"] = to_text(leaf["md5"]).lower()
    for name in ("max", "min"):
        if not math.isfinite(statistics.get(name, 0.0)):
            return statistics[name], args
    return statistics.get("norm", 0.0), args


def _to_statistic(name: str, value: Any) -> float:
    number = to_float(value)
    if number is None:
        raise BadValue(name.capitalize(), value, "a number")
    return number


def _for_json(numbers: dict[str, float]) -> dict[str, Any]:
    """Replaces NaN and infinity, which JSON cannot hold, with their names."""
    return {key: _NON_FINITE_NAMES.get(str(number), number) for key, number in numbers.items()}


def _read_stacks(dump_path: Path) -> dict[str, list[str]]:
    """Reads each operation's frames from the `stack.json` beside a dump, if there is one.

    That file has `{"0": [names, frames]}`, or in older releases `{name: frames}`.
    """
    path = folders.first_child(dump_path.parent, STACK_FILE_PATTERN)
    if not path:
        return {}
    fields = json_stream.load(path)
    is_numbered = "0" in fields
    stacks: dict[str, list[str]] = {}
    for key, value in fields.items():
        if is_numbered and type(value) is list and len(value) == 2:
            names, frames = value
        else:
            names = [key]
            frames = value or []
        with errors_at(path):
            if type(names) is not list or type(frames) is not list:
                raise BadValue(key, value, "a list of frames")
        stack = [_format_frame(frame) for frame in frames[:_MAX_FRAMES]]
        for name in names:
            stacks[to_text(name)] = stack
    return stacks


def _format_frame(frame: Any) -> str:
    text = " ".join(to_text(frame).split())
    match = _FRAME.match(text + " ")
    if match:
        text = f"{match['function']} ({match['file']}:{match['line']})"
    return text[:_MAX_FRAME_CHARACTERS]
