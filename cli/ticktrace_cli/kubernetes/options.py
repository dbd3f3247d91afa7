"""Checks the flags of `inject`, so that a wrong one is named now, and not in the pod."""

import re

from ticktrace_cli.kubernetes.connection import Connection
from ticktrace_cli.kubernetes.containers import Sidecar
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings

_QUANTITY = r"[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?"
_ASSIGNMENT = r"[A-Za-z_][A-Za-z0-9_]*=.*"


def parse(
    connection: Connection,
    *,
    image: str,
    pull_secret: str | None,
    assignments: list[str],
    cpu: str,
    memory: str,
    metrics_port: int | None,
) -> Sidecar:
    """The sidecar that the flags ask for. `assignments` are the values of `--env`."""
    _check("--cpu", cpu, _QUANTITY, "a quantity such as 500m")
    _check("--memory", memory, _QUANTITY, "a quantity such as 512Mi")
    variables = connection.variables()
    for assignment in assignments:
        _check("--env", assignment, _ASSIGNMENT, "NAME=VALUE")
        name, _, value = assignment.partition("=")
        variables[name] = value
    Settings.of_variables(variables).security.check()  # Both raise on a wrong value.
    return Sidecar(image, variables, connection.sources(), cpu, memory, metrics_port, pull_secret)


def _check(flag: str, value: str | None, pattern: str, expected: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.DOTALL):
        raise BadInput(f"{flag} is {value!r}, expected {expected}")
