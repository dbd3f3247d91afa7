"""A capture's settings, with the names, defaults and rules of MindSpore's profiler."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Callable

from ticktrace._shared import schedules, selectors
from ticktrace._shared.schedules import Complain, Schedule
from ticktrace._shared.selectors import Ranges
from ticktrace._shared.text import as_name

LEVELS = ("LevelNone", "Level0", "Level1", "Level2")
ACTIVITIES = ("CPU", "NPU", "GPU")
AIC_METRICS = (
    *("AiCoreNone", "PipeUtilization", "ArithmeticUtilization", "Memory", "MemoryL0", "MemoryUB"),
    *("ResourceConflictRatio", "L2Cache", "MemoryAccess"),
)
EXPORT_TYPES = ("text", "db")
HOST_SYS = ("cpu", "mem", "disk", "network", "osrt")
# A request comes from outside the job, so it names no file to write and no code to run.
NOT_IN_REQUESTS = ("output_path", "on_trace_ready")

_DEPRECATED = {
    "pcie": "use sys_interconnection",
    "hbm_ddr": "use profile_memory",
    "profile_communication": "use profiler_level Level1 or Level2",
    "op_time": "use activities with NPU",
    "profile_framework": "use activities with CPU",
    "host_stack": "use with_stack",
    "timeline_limit": "it has no effect",
}


class _WrongError(Exception):
    """Its message is what was expected."""


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _WrongError("true or false")
    return value


def _number(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 1 << 62:
        raise _WrongError("a whole number from 0")
    return value


def _path(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise _WrongError("a folder's path")
    return os.fsdecode(value)


def _function(value: object) -> object:
    if not callable(value):
        raise _WrongError("a function")
    return value


def _items(value: object) -> list[object]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    """Takes the name in any case, or a member of the framework's own enumeration."""
    known = {choice.lower(): choice for choice in choices}
    known |= {"none": choices[0]} if choices is AIC_METRICS else {}

    def read(value: object) -> str:
        name = getattr(value, "name", value)
        name = "GPU" if name == "CUDA" else name
        if not isinstance(name, str) or name.lower().replace("_", "") not in known:
            raise _WrongError(f"one of {', '.join(choices)}")
        return known[name.lower().replace("_", "")]

    return read


def _some_of(choices: tuple[str, ...]) -> Callable[[object], list[str]]:
    return lambda value: sorted(set(map(_one_of(choices), _items(value))), key=choices.index)


def _domains(value: object) -> list[str]:
    if not isinstance(value, (list, tuple)) or not all(isinstance(d, str) and d for d in value):
        raise _WrongError("a list of names")
    return sorted(set(value))


def _ranges(value: object) -> Ranges:
    try:
        return selectors.read(value)
    except ValueError:
        raise _WrongError("numbers and rising ranges such as 0,4-7") from None


def _token_range(value: object) -> tuple[int, int]:
    text = "-".join(map(as_name, _items(value)))
    if text.count("-") != 1 or "," in text:
        raise _WrongError("a first and a last number, such as 2-5")
    return _ranges(text)[0]


def _schedule(value: Any, complain: Complain) -> object:
    if isinstance(value, Mapping) and {"wait", "active"} <= set(value) <= set(Schedule._fields):
        return schedules.checked([value.get(name, 0) for name in Schedule._fields], complain)
    if not callable(value):
        raise _WrongError("wait and active, and maybe warmup, repeat and skip_first")
    return value


def _setting(read: Callable[..., object], default: Any = None) -> Any:
    return field(
        default_factory=lambda: list(default) if isinstance(default, list) else default,
        metadata={"read": read},
    )


@dataclass
class CaptureSettings:
    output_path: str = _setting(_path, "./data")
    on_trace_ready: Callable[[Any], object] | None = _setting(_function)
    export_type: list[str] = _setting(_some_of(EXPORT_TYPES), ["text"])
    schedule: Callable[[int], Any] | None = _setting(_schedule)
    ranks: Ranges = _setting(_ranges, [])
    steps: Ranges = _setting(_ranges, [])
    first_step: int | None = _setting(_number)
    token_range: tuple[int, int] | None = _setting(_token_range)
    start_profile: bool = _setting(_flag, True)
    profiler_level: str = _setting(_one_of(LEVELS), "Level0")
    activities: list[str] = _setting(_some_of(ACTIVITIES), ["CPU", "NPU"])
    record_shapes: bool = _setting(_flag, False)
    with_stack: bool = _setting(_flag, False)
    profile_memory: bool = _setting(_flag, False)
    mstx: bool = _setting(_flag, False)
    mstx_domain_include: list[str] = _setting(_domains, [])
    mstx_domain_exclude: list[str] = _setting(_domains, [])
    host_sys: list[str] = _setting(_some_of(HOST_SYS), [])
    sys_io: bool = _setting(_flag, False)
    sys_interconnection: bool = _setting(_flag, False)
    aic_metrics: str = _setting(_one_of(AIC_METRICS), "AiCoreNone")
    l2_cache: bool = _setting(_flag, False)
    data_process: bool = _setting(_flag, False)
    parallel_strategy: bool = _setting(_flag, False)
    sync_enable: bool = _setting(_flag, True)
    data_simplification: bool = _setting(_flag, True)
    hbm_ddr: bool = _setting(_flag, False)
    pcie: bool = _setting(_flag, False)

    @classmethod
    def read(
        cls, given: Mapping[str, object], complain: Complain, tell: Callable[[str], None]
    ) -> CaptureSettings:
        """`complain` hears of each invalid value, and `tell` of what the rules change."""
        settings, readers = cls(), {each.name: each.metadata["read"] for each in fields(cls)}
        given = dict(given)
        if (extra := given.pop("experimental_config", None)) is not None:
            given = {n: getattr(extra, n) for n in readers if hasattr(extra, n)} | given
        for name, value in given.items():
            if name in _DEPRECATED and (value is True or name not in readers):
                tell(f"{name} is deprecated; {_DEPRECATED[name]}")
            if name not in readers and name not in _DEPRECATED:
                complain(f"{as_name(name)!r} is not a setting of a capture", "the others")
            if name not in readers or value is None:
                continue
            try:
                read = readers[name]
                found = read(value, complain) if read is _schedule else read(value)
                setattr(settings, name, getattr(settings, name) if found == [] else found)
            except _WrongError as expected:
                wrong = f"{name} is {as_name(value)[:200]!r}, expected {expected}"
                complain(wrong, f"the default, {getattr(settings, name)}")
        settings._apply_rules(tell)
        return settings

    def for_request(self) -> dict[str, object]:
        """What differs from the defaults, as JSON holds it and as `read` takes it."""
        defaults = vars(CaptureSettings())
        values = {n: v for n, v in vars(self).items() if v != defaults[n]}
        values |= {n: selectors.spell(values[n]) for n in ("ranks", "steps") if n in values}
        if isinstance(self.schedule, Schedule):
            values["schedule"] = self.schedule._asdict()
        return {name: value for name, value in values.items() if name not in NOT_IN_REQUESTS}

    def _apply_rules(self, tell: Callable[[str], None]) -> None:
        def force(name: str, value: object, reason: str) -> None:
            if getattr(self, name) != value:
                setattr(self, name, value)
                tell(f"{name} becomes {value}, since {reason}")

        if self.schedule:
            force("data_process", False, "there is a schedule")
        if self.profiler_level == "LevelNone" and not self.mstx:
            force("profiler_level", "Level0", "LevelNone needs mstx")
        level = f"profiler_level is {self.profiler_level}"
        if self.profiler_level in ("LevelNone", "Level0"):
            force("aic_metrics", "AiCoreNone", level)
        elif self.aic_metrics == "AiCoreNone":
            force("aic_metrics", "PipeUtilization", level)
        if "CPU" not in self.activities:
            force("record_shapes", False, "activities lacks CPU")
        if not self.mstx:
            force("mstx_domain_include", [], "mstx is off")
            force("mstx_domain_exclude", [], "mstx is off")
        if self.mstx_domain_include:
            force("mstx_domain_exclude", [], "mstx_domain_include is set")
