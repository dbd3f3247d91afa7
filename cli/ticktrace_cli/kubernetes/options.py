"""Checks the flags of `inject`, so that a wrong one is named now, and not in the pod."""

import re
from dataclasses import dataclass

from ticktrace_cli.kubernetes.containers import Sidecar
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings, variable
from ticktrace_transport.security import MECHANISMS, PROTOCOLS

_QUANTITY = r"[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?"
_ASSIGNMENT = r"[A-Za-z_][A-Za-z0-9_]*=.*"


@dataclass(frozen=True)
class Connection:
    """The flags that say how the shipper reaches Kafka."""

    brokers: str
    topic_prefix: str | None
    security_protocol: str | None
    ca_secret: str | None
    client_secret: str | None
    sasl_secret: str | None
    sasl_mechanism: str | None
    sasl_username: str | None

    def __post_init__(self) -> None:
        if not self.brokers:
            raise BadInput("--brokers is empty, expected host:port")
        sasl = self.sasl_secret, self.sasl_mechanism, self.sasl_username
        if any(sasl) and not all(sasl):
            raise BadInput("SASL needs --sasl-secret, --sasl-mechanism and --sasl-username")
        protocol, mechanism = self.security_protocol, self.sasl_mechanism
        _check("--security-protocol", protocol, "|".join(PROTOCOLS), " or ".join(PROTOCOLS))
        _check("--sasl-mechanism", mechanism, "|".join(MECHANISMS), " or ".join(MECHANISMS))

    def variables(self) -> dict[str, str]:
        """The shipper's variables for the flags that were given."""
        by_flag = {
            "brokers": self.brokers,
            "topic-prefix": self.topic_prefix,
            "security-protocol": self.security_protocol,
            "sasl-mechanism": self.sasl_mechanism,
            "sasl-username": self.sasl_username,
        }
        return {variable(flag): value for flag, value in by_flag.items() if value}

    def secrets(self) -> dict[str, str]:
        """The names of the Secrets that were given, by what they are for."""
        by_use = {"ca": self.ca_secret, "client": self.client_secret, "sasl": self.sasl_secret}
        return {use: name for use, name in by_use.items() if name}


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
    Settings.of_variables(variables)  # It raises on a wrong value.
    return Sidecar(image, variables, connection.secrets(), cpu, memory, metrics_port, pull_secret)


def _check(flag: str, value: str | None, pattern: str, expected: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.DOTALL):
        raise BadInput(f"{flag} is {value!r}, expected {expected}")
