"""What `ticktrace capture` is asked for, checked and completed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ticktrace._shared import request_file, selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action, Schedule
from ticktrace_cli import console
from ticktrace_query import JobTrace
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation

_DEFAULT_STEPS = 5
_MAX_STEPS = 10_000
_LISTS = ("activities", "host_sys", "export_type", "mstx_domain_include", "mstx_domain_exclude")


@dataclass(frozen=True)
class CaptureOptions:
    """The job to ask, what it is to record, and the files to write."""

    job: str
    attempt: str | None
    recording: CaptureSettings
    step_count: int | None  # set if the first step is ours to choose
    timeout_seconds: float
    outputs: list[Path]


def parse(
    *,
    job: str,
    attempt: str | None,
    ranks: str | None,
    steps: str | None,
    start_step: int | None,
    timeout_seconds: float,
    output: Path,
    setting_flags: dict[str, Any],
) -> CaptureOptions:
    """`setting_flags` has the flags that are settings of a capture, by those names."""
    recording = _read_settings(setting_flags)
    recording.ranks = notation.ranges("--ranks", ranks)
    count = None
    if steps is None:
        count = _default_count(recording, start_step)
    elif steps.strip().isdecimal():
        ((count, _),) = notation.ranges("--steps", steps)
        if not count:
            raise BadInput("--steps is 0, expected a count from 1, or steps such as 0-0")
    else:
        recording.steps = notation.ranges("--steps", steps)
        if start_step is not None:
            raise BadInput("--start-step needs a count in --steps, not a list of steps")
    if count and start_step is not None:
        recording.steps = [(start_step, start_step + count - 1)]
        count = None

    export_types = recording.export_type if setting_flags["export_type"] else []
    outputs = _outputs(output, export_types)
    _check_steps(recording, count)
    return CaptureOptions(
        notation.job_name(job), attempt, recording, count, timeout_seconds, outputs
    )


def recorded_steps(recording: CaptureSettings) -> selectors.Ranges:
    """Those of a request's steps that its schedule records."""
    numbers = {step for first, last in recording.steps for step in range(first, last + 1)}
    recorded = [
        (step, step) for step in numbers if request_file.action_at(recording, step) >= Action.RECORD
    ]
    return selectors.parse(selectors.format_ranges(recorded)) if recorded else []


def _read_settings(flags: dict[str, Any]) -> CaptureSettings:
    def refuse(wrong: str, instead: str) -> NoReturn:
        raise BadInput(wrong)

    values = {name: value for name, value in flags.items() if value is not None}
    for name in values.keys() & _LISTS:
        values[name] = [item.strip() for item in values[name].split(",")]
    if "schedule" in values:
        values["schedule"] = _parse_schedule(values["schedule"])
    return CaptureSettings.read(values, refuse, lambda change: console.warn([change]))


def _parse_schedule(text: str) -> dict[str, object]:
    """Parses text such as "wait=1,active=2". A value that is no number is left to be refused."""
    schedule: dict[str, object] = {}
    for part in text.split(","):
        name, _, value = part.partition("=")
        is_number = value.strip().isdecimal() and len(value) <= 18
        schedule[name.strip().replace("-", "_")] = int(value) if is_number else value
    return schedule


def _default_count(recording: CaptureSettings, start_step: int | None) -> int | None:
    """How many steps to take without --steps. None for forward passes outside any step."""
    schedule = recording.schedule
    if isinstance(schedule, Schedule):
        return schedule.skip_first + schedule.cycle_steps * (schedule.repeat or 1)
    if recording.token_range and start_step is None:
        return None
    return _DEFAULT_STEPS


def _check_steps(recording: CaptureSettings, count: int | None) -> None:
    steps = recording.steps or [(0, (count or 1) - 1)]
    if max(last for _, last in steps) - min(first for first, _ in steps) >= _MAX_STEPS:
        raise BadInput(f"a capture covers at most {_MAX_STEPS:,} steps, from its first to its last")
    if recording.schedule and not recorded_steps(replace(recording, steps=steps)):
        raise BadInput("--schedule records none of --steps")


def _outputs(output: Path, export_types: list[str]) -> list[Path]:
    """The named file, or beside each other one for each export type."""
    is_database = JobTrace.format_of(output) == "db"
    stem = output.with_suffix("") if output.suffix.lower() == ".gz" else output
    by_type = {
        "text": stem.with_suffix(".json") if is_database else output,
        "db": output if is_database else stem.with_suffix(".db"),
    }
    return [by_type[export_type] for export_type in export_types] or [output]
