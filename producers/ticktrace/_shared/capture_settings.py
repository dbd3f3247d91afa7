"""A capture's settings, with the names, defaults and rules of MindSpore's profiler."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Callable

from ticktrace._shared import schedules, selectors
from ticktrace._shared.schedules import OnInvalid, Schedule
from ticktrace._shared.selectors import Ranges
from ticktrace._shared.text import as_name

LEVELS = ("LevelNone", "Level0", "Level1", "Level2")
ACTIVITIES = ("CPU", "NPU", "GPU")
AIC_METRICS = (
    "AiCoreNone",
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "ResourceConflictRatio",
    "L2Cache",
    "MemoryAccess",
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
_NUMBER_LIMIT = 1 << 62
_MAX_QUOTED_CHARACTERS = 200


class _InvalidSettingError(Exception):
    """A setting's reader refuses a value. The message says what was expected."""


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _InvalidSettingError("true or false")
    return value


def _number(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < _NUMBER_LIMIT:
        raise _InvalidSettingError("a whole number from 0")
    return value


def _path(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise _InvalidSettingError("a folder's path")
    return os.fsdecode(value)


def _function(value: object) -> object:
    if not callable(value):
        raise _InvalidSettingError("a function")
    return value


def _items(value: object) -> list[object]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    """Make a reader of one choice: its name in any case, or a framework's enumeration member."""
    by_lower_name = {choice.lower(): choice for choice in choices}
    if choices is AIC_METRICS:
        by_lower_name["none"] = "AiCoreNone"

    def read(value: object) -> str:
        name = getattr(value, "name", value)
        if name == "CUDA":
            name = "GPU"
        lower_name = name.lower().replace("_", "") if isinstance(name, str) else ""
        if lower_name not in by_lower_name:
            raise _InvalidSettingError(f"one of {', '.join(choices)}")
        return by_lower_name[lower_name]

    return read


def _some_of(choices: tuple[str, ...]) -> Callable[[object], list[str]]:
    """Make a reader of one choice or a list of them, which it puts in the order of `choices`."""
    read_one = _one_of(choices)

    def read(value: object) -> list[str]:
        return sorted({read_one(item) for item in _items(value)}, key=choices.index)

    return read


def _domains(value: object) -> list[str]:
    if isinstance(value, (list, tuple)) and all(isinstance(name, str) and name for name in value):
        return sorted(set(value))
    raise _InvalidSettingError("a list of names")


def _ranges(value: object) -> Ranges:
    try:
        return selectors.from_value(value)
    except ValueError:
        raise _InvalidSettingError("numbers and rising ranges such as 0,4-7") from None


def _token_range(value: object) -> tuple[int, int]:
    text = "-".join(map(as_name, _items(value)))
    if text.count("-") != 1 or "," in text:
        raise _InvalidSettingError("a first and a last number, such as 2-5")
    return _ranges(text)[0]


def _schedule(value: Any, on_invalid: OnInvalid) -> object:
    if isinstance(value, Mapping) and {"wait", "active"} <= set(value) <= set(Schedule._fields):
        return schedules.validated([value.get(name, 0) for name in Schedule._fields], on_invalid)
    if not callable(value):
        raise _InvalidSettingError("wait and active, and maybe warmup, repeat and skip_first")
    return value


def _setting(read: Callable[..., object], default: Any = None) -> Any:
    """Declare a field whose values `read` checks and converts."""
    return field(
        default_factory=lambda: list(default) if isinstance(default, list) else default,
        metadata={"read": read},
    )


@dataclass
class CaptureSettings:
    """What a capture records, when, and where it goes. `docs/captures.md` explains each."""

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
        cls, values: Mapping[str, object], on_invalid: OnInvalid, on_notice: Callable[[str], None]
    ) -> CaptureSettings:
        """Make settings of a user's values, in which an invalid or empty one takes its default.

        `on_invalid` is called for each invalid value. `on_notice` is called for each deprecated
        setting, and for each that is changed to agree with the others.
        """
        settings = cls()
        readers = {setting.name: setting.metadata["read"] for setting in fields(cls)}
        values = dict(values)
        experimental = values.pop("experimental_config", None)
        if experimental is not None:
            names = [name for name in readers if hasattr(experimental, name)]
            values = {name: getattr(experimental, name) for name in names} | values
        for name, value in values.items():
            if name in _DEPRECATED and (value is True or name not in readers):
                on_notice(f"{name} is deprecated; {_DEPRECATED[name]}")
            if name not in readers and name not in _DEPRECATED:
                on_invalid(f"{as_name(name)!r} is not a setting of a capture", "the others")
            if name not in readers or value is None:
                continue
            read = readers[name]
            try:
                parsed = read(value, on_invalid) if read is _schedule else read(value)
            except _InvalidSettingError as expected:
                problem = f"{name} is {as_name(value)[:_MAX_QUOTED_CHARACTERS]!r}"
                default = getattr(settings, name)
                on_invalid(f"{problem}, expected {expected}", f"the default, {default}")
                continue
            if parsed != []:
                setattr(settings, name, parsed)
        settings._apply_rules(on_notice)
        return settings

    def to_request_values(self) -> dict[str, object]:
        """Return the settings that differ from the defaults, as JSON values that `read` takes."""
        defaults = vars(CaptureSettings())
        values = {name: value for name, value in vars(self).items() if value != defaults[name]}
        for name in ("ranks", "steps"):
            if name in values:
                values[name] = selectors.format_ranges(values[name])
        if isinstance(self.schedule, Schedule):
            values["schedule"] = self.schedule._asdict()
        return {name: value for name, value in values.items() if name not in NOT_IN_REQUESTS}

    def _apply_rules(self, on_notice: Callable[[str], None]) -> None:
        """Change the settings that conflict with others, as MindSpore's profiler does."""

        def force(name: str, value: object, reason: str) -> None:
            if getattr(self, name) != value:
                setattr(self, name, value)
                on_notice(f"{name} becomes {value}, since {reason}")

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
