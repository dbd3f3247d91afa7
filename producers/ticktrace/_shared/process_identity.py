"""Who this process is, from `init()` and from what schedulers and launchers export."""

from __future__ import annotations

import os
import sys

from ticktrace._shared.text import as_name
from ticktrace._shared.warn import warn_once

_JOB = ("TICKTRACE_JOB", "SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME")
_RANK = (
    *("TICKTRACE_RANK", "RANK", "RANK_ID"),
    *("OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"),
)
_WORLD = ("TICKTRACE_WORLD_SIZE", "WORLD_SIZE", "RANK_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
_SCHEDULER_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_NUMBERS = ("rank", "world_size")
_GIVEN = "_TICKTRACE_GIVEN_"
_LOOPBACK = ("localhost", "::1", "[::1]", "0.0.0.0")

RUN_ID = "_TICKTRACE_RUN"  # `ticktrace run` sets it anew each time.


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
        if field == "rank":
            os.environ.pop(_GIVEN + "by", None)


def identity() -> dict[str, object]:
    values = _from_environment()
    for field, found in values.items():
        values[field] = _given(field, found) or found
        if field in _NUMBERS:
            values[field] = int(str(values[field] or 0))
    values["job"] = values["job"] or _script_name()
    values["host"] = _first(("TICKTRACE_HOST",)) or as_name(os.uname().nodename)
    values["pod"] = _first(("TICKTRACE_POD",))
    values["pid"] = os.getpid()
    return values


def hints() -> dict[str, object]:
    """What suggests which other processes this one trains with."""
    return {
        "launch": _launch(),
        "run": _first((RUN_ID,)),
        "scheduler_step": _first(("SLURM_STEP_ID",)),
        "rendezvous": _rendezvous(),
        "parent_pid": os.getppid(),
        "failures": _first_number(("TORCHELASTIC_RESTART_COUNT",)) or 0,
    }


def take_group_rank(rank: int, world_size: int) -> bool:
    """Takes the rank in the default process group. True if the identity has to be renewed.

    It wins over a launcher's variables, which may count pods or tasks, but not over the user.
    """
    found = _from_environment()
    is_ours = os.environ.get(_GIVEN + "by") == "group"
    if _first(("TICKTRACE_RANK",)) or (_given("rank", found["rank"]) and not is_ours):
        return False
    current = identity()
    agrees = (current["rank"], current["world_size"]) == (rank, world_size)
    # A library may make a group of one in each rank, for its own use.
    if _first(("RANK",)) and (agrees or world_size == 1):
        return False
    give({"rank": rank, "world_size": world_size})
    os.environ[_GIVEN + "by"] = "group"
    return True


def is_named_by_launcher() -> bool:
    """Whether this process is one part of a training that something else has started."""
    is_one_of_many = (_first_number(_WORLD) or 0) > 1 or bool(_first_number(_RANK))
    return is_one_of_many or bool(_first(("TICKTRACE_ATTEMPT", *_SCHEDULER_JOB)))


def first_step() -> int:
    return _first_number(("TICKTRACE_FIRST_STEP",)) or 0


def _from_environment() -> dict[str, object]:
    return {
        "job": _first(_JOB),
        "attempt": _attempt(),
        "rank": _first_number(_RANK),
        "world_size": _first_number(_WORLD),
    }


def _given(field: str, found: object) -> str:
    """What `give` has kept for this field, unless the environment has changed since."""
    overridden, _, given = os.environ.get(_GIVEN + field, "").partition("\n")
    return given if overridden == ascii(found) else ""


def _attempt() -> str:
    name = _first(("TICKTRACE_ATTEMPT", *_SCHEDULER_JOB)) or _torchrun_id()
    if not name:
        return ""
    restarts = [_first_number((f"{by}_RESTART_COUNT",)) for by in ("SLURM", "TORCHELASTIC")]
    if restarts[0]:
        name += f"-r{restarts[0]}"
    return f"{name}.{restarts[1]}" if restarts[1] else name


def _launch() -> str:
    """The name that all ranks and all restarts share, unless `run` has made it up."""
    run = _first((RUN_ID,))
    named = _given("attempt", _attempt()) or _first(("TICKTRACE_ATTEMPT",))
    if named and named != run:
        return named
    return _first(("TICKTRACE_LAUNCH", *_SCHEDULER_JOB)) or ("" if run else _torchrun_id())


def _torchrun_id() -> str:
    found = _first(("TORCHELASTIC_RUN_ID",))
    return "" if found == "none" else found  # That is its id when none is given.


def _rendezvous() -> str:
    """ADDRESS:PORT, with every spelling of the loopback address as `localhost`."""
    address = _first(("MASTER_ADDR",)).lower()
    if address in _LOOPBACK or address.startswith("127."):
        address = "localhost"
    return address and f"{address}:{_first(('MASTER_PORT',))}"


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
