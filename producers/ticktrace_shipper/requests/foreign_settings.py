"""Settings as MindSpore's profiler_config.json and the dyno daemon spell them."""

from collections.abc import Mapping
from dataclasses import fields

from ticktrace._shared import capture_settings as own
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace_transport.stats import logger

_ALIASES = {"msprof_tx": "mstx", "report_input_shapes": "record_shapes", "rank_list": "ranks"}
_NUMBERED: dict[str, dict[int, object]] = {
    "profiler_level": dict(enumerate(own.LEVELS, -1)),
    "activities": {0: ["CPU", "NPU"], 1: ["CPU"], 2: ["NPU"]},
    "export_type": {0: ["text"], 1: ["db"], 2: ["text", "db"]},
    "aic_metrics": dict(enumerate(own.AIC_METRICS, -1)),
}
_DEFAULTS = vars(CaptureSettings())
_TAKEN = {each.name for each in fields(CaptureSettings)} - {
    *own.NOT_IN_REQUESTS,
    "steps",
    "first_step",
}


def read_settings(source: str, values: Mapping[str, object]) -> CaptureSettings:
    """Other keys, such as the paths, are left out. An invalid value is logged, and not used."""
    named = {_ALIASES.get(name, name): value for name, value in values.items()}
    return CaptureSettings.read(
        {name: _plain(name, value) for name, value in named.items() if name in _TAKEN},
        lambda wrong, instead: logger.warning("%s: %s; using %s", source, wrong, instead),
        lambda change: logger.warning("%s: %s", source, change),
    )


def whole_number(values: Mapping[str, object], name: str, default: int) -> int:
    """Raises ValueError."""
    text = str(_tidy(values.get(name, default)))
    if not (text.isascii() and text.removeprefix("-").isdecimal() and len(text) <= 18):
        raise ValueError(f"{name} is {text[:100]!r}, expected a whole number")
    return int(text)


def _tidy(value: object) -> object:
    if type(value) is float and value.is_integer():
        return int(value)
    return value.strip() if isinstance(value, str) else value


def _plain(name: str, value: object) -> object:
    value = [*map(_tidy, value)] if isinstance(value, list) else _tidy(value)
    if type(value) is int:
        return _NUMBERED.get(name, {}).get(value, value)
    if not isinstance(value, str):
        return value
    if isinstance(_DEFAULTS[name], bool):
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(_DEFAULTS[name], list):
        return [] if value in ("None", "") else [item.strip() for item in value.split(",")]
    return value
