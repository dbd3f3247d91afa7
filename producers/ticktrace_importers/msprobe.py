"""msprobe's `dump.json` and `debug.json`, as probes. They have an order, and no times."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ticktrace_importers import folders, json_stream
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import valued
from ticktrace_importers.values import (
    BadValue,
    field,
    listed,
    located,
    to_float,
    to_json,
    to_text,
    whole_number,
)
from ticktrace_schemas.rows import NO_STEP, Kind

FIELDS = ("task", "framework", "level", "data")  # the top-level keys that are read
STACKS = r"stack\.json(\.gz)?"
_PID, _STEP_NS, _PROBE_NS, _MOST_FRAMES, _LONGEST_FRAME = 5, 10**9, 1000, 32, 300
_STATISTICS = ("max", "min", "mean", "norm")
_PARTS: dict[object, object] = {"input_args": "input", "input_kwargs": "input"}
_FRAME = re.compile(r"File (.*), line (\d+), in (.*?),\s", re.DOTALL)


def read(path: Path, about: dict[str, Any], recording: Recording) -> bool:
    """False if it is none of msprobe's. A step is drawn as a second, and a probe as 1 µs."""
    is_its = any(field(about, key) is not None for key in ("task", "framework"))
    if not is_its or type(data := field(about, "data")) is not dict:
        return False
    step = NO_STEP if (told := folders.step(path)) is None else told
    recording.content += b"%d" % step  # Two steps may have the same values.
    recording.origin_ns, stacks = max(step, 0) * _STEP_NS, _stacks(path)
    thread = recording.threads.named(_PID, "msprobe", 1, to_text(field(about, "level")))
    for key, value in data.items():
        stack = {"stack": stacks[key]} if key in stacks else {}
        for name, leaf in _leaves(key, value):
            with located(f"{path}: {name}"):
                described = _describe(leaf)
            if described and recording.is_new():
                recording.last_ns = ns = recording.entries * _PROBE_NS
                norm, args = described[0], to_json(described[1] | stack)
                row = valued(Kind.PROBE, ns, norm, thread, to_text(name), "probe", args, step)
                recording.rows.add(row)
    return True


def _leaves(name: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Named as msprobe's own comparison names them, such as `Functional.relu.0.forward.input.0`."""
    if type(value) is dict and type(field(value, "type")) is str:
        yield name, value
    elif type(value) in (dict, list):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _leaves(f"{name}.{_PARTS.get(key, key)}", item)


def _describe(leaf: dict[str, Any]) -> tuple[float, dict[str, Any]] | None:
    """The event's value, which is finite unless the tensor is not, and the probe's arguments."""
    leaf = {key.lower(): value for key, value in leaf.items()}
    if "shape" not in leaf:
        if leaf["type"].lower() == "str" or (number := to_float(leaf.get("value"))) is None:
            return None
        # An infinite constant, as in a mask, is no fault.
        statistics = dict(zip(_STATISTICS, (number, number, number, abs(number)), strict=True))
        about = _as_json(statistics) | {"shape": [], "dtype": to_text(leaf["type"])}
        return abs(number) if math.isfinite(number) else 0.0, about
    shape = [whole_number(size) for size in listed(leaf, "shape")] if leaf["shape"] else []
    statistics = {key: _number(key, leaf[key]) for key in _STATISTICS if leaf.get(key) is not None}
    about = _as_json(statistics) | {"shape": shape, "dtype": to_text(leaf.get("dtype"))}
    about |= {"crc32": to_text(leaf["md5"]).lower()} if leaf.get("md5") else {}
    extremes = (statistics.get(key, 0.0) for key in ("max", "min"))
    return next((v for v in extremes if not math.isfinite(v)), statistics.get("norm", 0.0)), about


def _number(name: str, value: Any) -> float:
    if (number := to_float(value)) is None:
        raise BadValue(name.capitalize(), value, "a number")
    return number


def _as_json(numbers: dict[str, float]) -> dict[str, Any]:
    words = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return {key: words.get(str(number), number) for key, number in numbers.items()}


def _stacks(path: Path) -> dict[str, list[str]]:
    """The file has `{"0": [names, frames]}`, or from older releases `{name: frames}`."""
    if not (beside := folders.child(path.parent, STACKS)):
        return {}
    found, stacks = json_stream.load(beside), dict[str, list[str]]()
    for key, value in found.items():
        names, frames = [key], value or []
        if "0" in found and type(value) is list and len(value) == 2:
            names, frames = value
        with located(beside):
            if type(names) is not list or type(frames) is not list:
                raise BadValue(key, value, "a list of frames")
        frames = [*map(_frame, frames[:_MOST_FRAMES])]
        stacks |= dict.fromkeys(map(to_text, names), frames)
    return stacks


def _frame(given: Any) -> str:
    text = " ".join(to_text(given).split())
    match = _FRAME.match(text + " ")
    return (f"{match[3]} ({match[1]}:{match[2]})" if match else text)[:_LONGEST_FRAME]
