"""Capture settings as MindSpore's profiler_config.json and the dyno daemon spell them."""

from collections.abc import Mapping
from dataclasses import fields

from ticktrace._shared.capture_settings import (
    AIC_METRICS,
    LEVELS,
    NOT_IN_REQUESTS,
    CaptureSettings,
)
from ticktrace_transport.stats import logger

_MAX_NUMBER_CHARACTERS = 18  # so that it fits in 64 bits
_OUR_NAMES = {"msprof_tx": "mstx", "report_input_shapes": "record_shapes", "rank_list": "ranks"}
# For the settings that may be given as a number, the value that each number stands for.
_VALUES_BY_NUMBER: dict[str, dict[int, object]] = {
    "profiler_level": dict(enumerate(LEVELS, start=-1)),
    "activities": {0: ["CPU", "NPU"], 1: ["CPU"], 2: ["NPU"]},
    "export_type": {0: ["text"], 1: ["db"], 2: ["text", "db"]},
    "aic_metrics": dict(enumerate(AIC_METRICS, start=-1)),
}
_DEFAULTS = vars(CaptureSettings())
_IGNORED_NAMES = {*NOT_IN_REQUESTS, "steps", "first_step"}  # Each source works the steps out.
_ACCEPTED_NAMES = {setting.name for setting in fields(CaptureSettings)} - _IGNORED_NAMES


def read_settings(source: str, values: Mapping[str, object]) -> CaptureSettings:
    """Reads the values that are capture settings, and ignores other keys, such as the paths.

    An invalid value is not used, and is logged under the name `source`.
    """
    renamed = {_OUR_NAMES.get(name, name): value for name, value in values.items()}
    accepted = {
        name: _translate(name, value) for name, value in renamed.items() if name in _ACCEPTED_NAMES
    }
    return CaptureSettings.read(
        accepted,
        lambda problem, fallback: logger.warning("%s: %s; using %s", source, problem, fallback),
        lambda change: logger.warning("%s: %s", source, change),
    )


def whole_number(values: Mapping[str, object], name: str, default: int) -> int:
    """Returns a value as an integer, be it a number or text. Raises ValueError if it is not one."""
    text = str(_normalise(values.get(name, default)))
    is_integer = text.isascii() and text.removeprefix("-").isdecimal()
    if not is_integer or len(text) > _MAX_NUMBER_CHARACTERS:
        raise ValueError(f"{name} is {text[:100]!r}, expected a whole number")
    return int(text)


def _normalise(value: object) -> object:
    """Turns a float such as 2.0 into an integer, and strips text."""
    if type(value) is float and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return value.strip()
    return value


def _translate(name: str, value: object) -> object:
    """Turns a setting's number or text into the type of its default, where that is possible."""
    if isinstance(value, list):
        return [_normalise(item) for item in value]
    value = _normalise(value)
    if type(value) is int:
        return _VALUES_BY_NUMBER.get(name, {}).get(value, value)
    if not isinstance(value, str):
        return value
    if isinstance(_DEFAULTS[name], bool):
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(_DEFAULTS[name], list):
        return [] if value in ("None", "") else [item.strip() for item in value.split(",")]
    return value
