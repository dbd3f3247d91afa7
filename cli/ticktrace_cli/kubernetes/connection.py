"""How a pod's shipper reaches Kafka: its variables, and the volumes that have its credentials."""

from dataclasses import dataclass
from typing import Any

from ticktrace_cli.kubernetes.manifests import quoted
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import variable
from ticktrace_transport.security import MSK_IAM, NOT_THE_BROKERS_AUTHORITY, OAUTH

USES = ("ca", "client", "sasl", "strimzi", "token")  # what a volume may be for


def folder(use: str) -> str:
    """Where the shipper has the volume that is for this."""
    return f"/etc/ticktrace/{use}"


@dataclass(frozen=True)
class Connection:
    """The flags of `inject` that say how the shipper reaches Kafka."""

    brokers: str
    topic_prefix: str | None
    security_protocol: str | None
    ca_secret: str | None
    client_secret: str | None
    sasl_secret: str | None
    sasl_mechanism: str | None
    sasl_username: str | None
    sasl_token_url: str | None
    sasl_scope: str | None
    sasl_extensions: str | None
    sasl_audience: str | None
    strimzi_user: str | None

    def __post_init__(self) -> None:
        """Checks the flags that only `inject` has. The settings check the others."""
        if not self.brokers:
            raise BadInput("--brokers is empty, expected host:port")
        sasl = self.sasl_secret, self.sasl_mechanism, self.sasl_username
        if self.strimzi_user and (any(sasl) or self.client_secret):
            raise BadInput("--strimzi-user has the credentials; leave out --client-secret and SASL")
        if self.strimzi_user and self.strimzi_user == self.ca_secret:
            raise BadInput(f"--ca-secret {NOT_THE_BROKERS_AUTHORITY}")
        if self.sasl_audience and (not self._has_token_file or self.sasl_secret):
            raise BadInput(
                f"--sasl-audience needs --sasl-mechanism {OAUTH}, and no --sasl-secret or"
                " --sasl-token-url"
            )
        if self._has_token_file:
            if not (self.sasl_secret or self.sasl_audience) or self.sasl_username:
                raise BadInput(
                    f"{OAUTH} needs --sasl-token-url, --sasl-audience, or a token in --sasl-secret"
                    " and no --sasl-username"
                )
        elif self._mechanism != MSK_IAM and any(sasl) and not all(sasl):
            raise BadInput("SASL needs --sasl-secret, --sasl-mechanism and --sasl-username")

    def variables(self) -> dict[str, str]:
        """The shipper's variables for the flags that were given."""
        by_flag = {
            "tls-ca-file": self.ca_secret and f"{folder('ca')}/ca.crt",
            "tls-cert-file": self.client_secret and f"{folder('client')}/tls.crt",
            "tls-key-file": self.client_secret and f"{folder('client')}/tls.key",
            "strimzi-user-dir": self.strimzi_user and folder("strimzi"),
            "sasl-token-file": self.sasl_audience and f"{folder('token')}/token",
            "brokers": self.brokers,
            "topic-prefix": self.topic_prefix,
            "security-protocol": self.security_protocol,
            "sasl-mechanism": self.sasl_mechanism,
            "sasl-username": self.sasl_username,
            "sasl-token-url": self.sasl_token_url,
            "sasl-scope": self.sasl_scope,
            "sasl-extensions": self.sasl_extensions,
        }
        variables = {variable(flag): value for flag, value in by_flag.items() if value}
        if self.sasl_secret:
            name, key = self._sasl_secrets_use()
            variables[name] = f"{folder('sasl')}/{key}"
        return variables

    def sources(self) -> dict[str, dict[str, Any]]:
        """The source of each volume, by what it is for. A missing Secret holds no pod back."""
        secrets = {
            "ca": self.ca_secret,
            "client": self.client_secret,
            "sasl": self.sasl_secret,
            "strimzi": self.strimzi_user,
        }
        sources: dict[str, dict[str, Any]] = {
            use: {"secret": {"secretName": quoted(name), "optional": True}}
            for use, name in secrets.items()
            if name
        }
        if self.sasl_audience:  # The kubelet renews it.
            token = {"audience": quoted(self.sasl_audience), "path": "token"}
            sources["token"] = {"projected": {"sources": [{"serviceAccountToken": token}]}}
        return sources

    @property
    def _mechanism(self) -> str:
        return (self.sasl_mechanism or "").upper()

    @property
    def _has_token_file(self) -> bool:
        return self._mechanism == OAUTH and not self.sasl_token_url

    def _sasl_secrets_use(self) -> tuple[str, str]:
        """The variable that names a file of --sasl-secret, and that file's key."""
        if self._mechanism == MSK_IAM:
            return "AWS_SHARED_CREDENTIALS_FILE", "credentials"
        if self._has_token_file:
            return variable("sasl-token-file"), "token"
        return variable("sasl-password-file"), "password"
