"""Who this process is, from `init()` and from what schedulers and launchers export."""

from __future__ import annotations

import os
import sys

from ticktrace._text import as_name
from ticktrace._warn import warn_once

_JOB = ("TICKTRACE_JOB", "SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME")
_RANK = (
    *("TICKTRACE_RANK", "RANK", "RANK_ID"),
    *("OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"),
)
_WORLD = ("TICKTRACE_WORLD_SIZE", "WORLD_SIZE", "RANK_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
_RUN = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")
_NUMBERS = ("rank", "world_size")
_GIVEN = "_TICKTRACE_GIVEN_"


def give(values: dict[str, object]) -> None:
    """Keeps the arguments of `init()` in the environment, where spawned children find them.

    Each stands beside the value that it overrides. A child that a launcher gives another `RANK`
    sees that this has changed, and takes its own.
    """
    found = _from_environment()
    for field, value in values.items():
        text = as_name(value).replace("\0", "\\x00")
        if value is None or not text:
            continue
        if field in _NUMBERS and _number(f"init({field}=)", text) is None:
            continue
        os.environ[_GIVEN + field] = f"{found[field]!a}\n{text}"


def identity() -> dict[str, object]:
    values = _from_environment()
    for field, found in values.items():
        overridden, _, given = os.environ.get(_GIVEN + field, "").partition("\n")
        if given and overridden == ascii(found):
            values[field] = given
        if field in _NUMBERS:
            values[field] = int(str(values[field] or 0))
    values["job"] = values["job"] or _script_name()
    values["host"] = _first(("TICKTRACE_HOST",)) or as_name(os.uname().nodename)
    values["pod"] = _first(("TICKTRACE_POD",))
    values["pid"] = os.getpid()
    return values


def is_rank_given() -> bool:
    """By the user, or by a launcher that counts the ranks of training and not its own tasks."""
    return _GIVEN + "rank" in os.environ or bool(_first(_RANK[:2]))


def first_step() -> int:
    return _first_number(("TICKTRACE_FIRST_STEP",)) or 0


def _from_environment() -> dict[str, object]:
    return {
        "job": _first(_JOB),
        "attempt": _attempt(),
        "rank": _first_number(_RANK),
        "world_size": _first_number(_WORLD),
    }


def _attempt() -> str:
    run = _first(("TICKTRACE_ATTEMPT",))
    if not run and (run := _first(_RUN)) == "none":  # torchrun's id when none is given
        run = ""
    if not run:
        return ""
    restarts = [_first_number((f"{by}_RESTART_COUNT",)) for by in ("SLURM", "TORCHELASTIC")]
    if restarts[0]:
        run += f"-r{restarts[0]}"
    return f"{run}.{restarts[1]}" if restarts[1] else run


def _script_name() -> str:
    path = sys.argv[0] if getattr(sys, "argv", None) else ""
    if os.path.basename(path) == "__main__.py":
        path = os.path.dirname(path)
    name = os.path.splitext(os.path.basename(path))[0]
    return as_name(name) if name and not name.startswith("-") else "python"


def _first(variables: tuple[str, ...]) -> str:
    return as_name(next(filter(None, map(os.environ.get, variables)), ""))


def _first_number(variables: tuple[str, ...]) -> int | None:
    for variable in variables:
        text = os.environ.get(variable)
        if text and (number := _number(variable, text)) is not None:
            return number
    return None


def _number(source: str, text: str) -> int | None:
    if text.strip().isdecimal() and len(text) < 10:
        return int(text)
    warn_once(source, f"{source} is {text!r}, expected a whole number from 0; ignoring it")
    return None
