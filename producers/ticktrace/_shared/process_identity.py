"""Who this process is, from `init()` and from what schedulers and launchers export."""

from __future__ import annotations

import os
import sys

from ticktrace._shared.text import as_name
from ticktrace._shared.warn import warn_once

RUN_ID_VARIABLE = "_TICKTRACE_RUN"  # `ticktrace run` sets it anew each time.

# In each list, the first variable that is set wins.
_JOB_VARIABLES = ("TICKTRACE_JOB", "SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME")
_RANK_VARIABLES = (
    "TICKTRACE_RANK",
    "RANK",
    "RANK_ID",
    "OMPI_COMM_WORLD_RANK",
    "SLURM_PROCID",
    "JOB_COMPLETION_INDEX",
)
_WORLD_SIZE_VARIABLES = (
    "TICKTRACE_WORLD_SIZE",
    "WORLD_SIZE",
    "RANK_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "SLURM_NTASKS",
)
_SCHEDULER_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")

_OVERRIDE_PREFIX = "_TICKTRACE_GIVEN_"  # followed by a field's name
_RANK_SOURCE_VARIABLE = _OVERRIDE_PREFIX + "by"  # "group" if the rank is the process group's

_NUMERIC_FIELDS = ("rank", "world_size")
_MAX_DIGITS = 9
_LOOPBACK_ADDRESSES = ("localhost", "::1", "[::1]", "0.0.0.0")


def set_overrides(values: dict[str, object]) -> None:
    """Override fields of the identity, in this process and in those that it starts.

    The overrides are kept in the environment, each beside the value that it replaces. A child to
    which a launcher gives another `RANK` sees that this has changed, and takes its own.
    """
    exported = _exported_fields()
    for field, value in values.items():
        text = as_name(value).replace("\0", "\\x00")
        if value is None or not text:
            continue
        if field in _NUMERIC_FIELDS and _parse_number(f"init({field}=)", text) is None:
            continue
        os.environ[_OVERRIDE_PREFIX + field] = f"{exported[field]!a}\n{text}"
        if field == "rank":
            os.environ.pop(_RANK_SOURCE_VARIABLE, None)


def identity() -> dict[str, object]:
    """Return this process's job, attempt, rank, world_size, host, pod and pid."""
    fields: dict[str, object] = {}
    for field, exported in _exported_fields().items():
        value = _override(field, exported) or exported
        fields[field] = int(str(value or 0)) if field in _NUMERIC_FIELDS else value
    fields["job"] = fields["job"] or _script_name()
    fields["host"] = _first_text("TICKTRACE_HOST") or as_name(os.uname().nodename)
    fields["pod"] = _first_text("TICKTRACE_POD")
    fields["pid"] = os.getpid()
    return fields


def grouping_hints() -> dict[str, object]:
    """Return the facts that suggest which other processes this one trains with."""
    return {
        "launch": _launch_name(),
        "run": _first_text(RUN_ID_VARIABLE),
        "scheduler_step": _first_text("SLURM_STEP_ID"),
        "rendezvous": _rendezvous(),
        "parent_pid": os.getppid(),
        "failures": _first_number("TORCHELASTIC_RESTART_COUNT") or 0,
    }


def adopt_group_rank(rank: int, world_size: int) -> bool:
    """Adopt this process's rank in the default process group, and return whether it was adopted.

    It wins over a launcher's variables, which may count pods or tasks, but not over the user.
    """
    rank_override = _override("rank", _exported_fields()["rank"])
    is_from_group = os.environ.get(_RANK_SOURCE_VARIABLE) == "group"
    if _first_text("TICKTRACE_RANK") or (rank_override and not is_from_group):
        return False
    current = identity()
    agrees = current["rank"] == rank and current["world_size"] == world_size
    # A library may make a group of one in each rank, for its own use.
    if _first_text("RANK") and (agrees or world_size == 1):
        return False
    set_overrides({"rank": rank, "world_size": world_size})
    os.environ[_RANK_SOURCE_VARIABLE] = "group"
    return True


def is_named_by_launcher() -> bool:
    """Whether this process is one part of a training that something else has started."""
    world_size = _first_number(*_WORLD_SIZE_VARIABLES) or 0
    if world_size > 1 or _first_number(*_RANK_VARIABLES):
        return True
    return bool(_first_text("TICKTRACE_ATTEMPT", *_SCHEDULER_JOB_VARIABLES))


def first_step() -> int:
    """Return the number of the first step, which is above 0 for a resumed job."""
    return _first_number("TICKTRACE_FIRST_STEP") or 0


def _exported_fields() -> dict[str, object]:
    """Return the identity as the environment gives it, before any override."""
    return {
        "job": _first_text(*_JOB_VARIABLES),
        "attempt": _attempt_name(),
        "rank": _first_number(*_RANK_VARIABLES),
        "world_size": _first_number(*_WORLD_SIZE_VARIABLES),
    }


def _override(field: str, exported: object) -> str:
    """Return a field's override, or "" if it has none or the exported value has changed since."""
    replaced, _, override = os.environ.get(_OVERRIDE_PREFIX + field, "").partition("\n")
    return override if replaced == ascii(exported) else ""


def _attempt_name() -> str:
    name = _first_text("TICKTRACE_ATTEMPT", *_SCHEDULER_JOB_VARIABLES) or _torchrun_id()
    if not name:
        return ""
    slurm_restarts = _first_number("SLURM_RESTART_COUNT")
    if slurm_restarts:
        name += f"-r{slurm_restarts}"
    torchrun_restarts = _first_number("TORCHELASTIC_RESTART_COUNT")
    if torchrun_restarts:
        name += f".{torchrun_restarts}"
    return name


def _launch_name() -> str:
    """Return the name that all ranks and all restarts share, unless `run` has made it up."""
    run_id = _first_text(RUN_ID_VARIABLE)
    attempt = _override("attempt", _attempt_name()) or _first_text("TICKTRACE_ATTEMPT")
    if attempt and attempt != run_id:
        return attempt
    launch = _first_text("TICKTRACE_LAUNCH", *_SCHEDULER_JOB_VARIABLES)
    if launch or run_id:
        return launch
    return _torchrun_id()


def _torchrun_id() -> str:
    run_id = _first_text("TORCHELASTIC_RUN_ID")
    return "" if run_id == "none" else run_id  # "none" is torchrun's default.


def _rendezvous() -> str:
    """Return ADDRESS:PORT, with every spelling of the loopback address as `localhost`."""
    address = _first_text("MASTER_ADDR").lower()
    if not address:
        return ""
    if address in _LOOPBACK_ADDRESSES or address.startswith("127."):
        address = "localhost"
    return f"{address}:{_first_text('MASTER_PORT')}"


def _script_name() -> str:
    path = sys.argv[0] if getattr(sys, "argv", None) else ""
    if os.path.basename(path) == "__main__.py":
        path = os.path.dirname(path)
    name = os.path.splitext(os.path.basename(path))[0]
    return as_name(name) if name and not name.startswith("-") else "python"


def _first_text(*variables: str) -> str:
    """Return the first of these environment variables that is not empty, or ""."""
    for variable in variables:
        text = os.environ.get(variable)
        if text:
            return as_name(text)
    return ""


def _first_number(*variables: str) -> int | None:
    """Return the first of these environment variables that holds a valid number."""
    for variable in variables:
        text = os.environ.get(variable)
        number = _parse_number(variable, text) if text else None
        if number is not None:
            return number
    return None


def _parse_number(source: str, text: str) -> int | None:
    if text.strip().isdecimal() and len(text) <= _MAX_DIGITS:
        return int(text)
    warn_once(source, f"{source} is {text!r}, expected a whole number from 0; ignoring it")
    return None
