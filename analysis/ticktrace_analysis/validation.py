"""Checks what a rule gives, so that a wrong value fails in that rule and not in a view."""

from typing import Annotated, Any, Literal

import msgspec

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.arrays import INT64_MAX
from ticktrace_schemas.incident import SEVERITIES

_UnixNs = Annotated[int, msgspec.Meta(le=INT64_MAX)]

_FIELD_TYPES: dict[str, Any] = {
    "kind": str,
    "tier": Tier,
    "severity": Literal[SEVERITIES],
    "cause": Cause,
    "ranks": list[int],
    "hosts": list[str],
    "process": str,
    "steps": tuple[int, int] | None,
    "since_ns": _UnixNs | None,
    "phase": str | None,
    "holds": bool,
    "witnesses": list[int],
    "example": tuple[int, int] | None,
}


def validate(candidate: object) -> None:
    """Turns a candidate's fields into Python's own values. Raises `TypeError` for a wrong one."""
    if not isinstance(candidate, Candidate):
        raise TypeError(f"it yields {candidate!r}, expected an instance of Candidate")
    for name, field_type in _FIELD_TYPES.items():
        setattr(candidate, name, as_type(name, getattr(candidate, name), field_type))


def as_type(name: str, value: object, expected: Any) -> Any:
    """A value, which may be NumPy's, as the expected type. Raises `TypeError` if it is not one."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=from_numpy), expected)
    except (TypeError, msgspec.ValidationError) as error:
        raise TypeError(f"{name} is wrong: {error}") from None


def from_numpy(value: Any) -> Any:
    """One of NumPy's scalars or arrays as Python's own. Raises `TypeError` for anything else."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} is no number, text or list")
    return value.tolist()
