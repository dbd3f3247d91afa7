"""How a Kafka client proves who it is. Secrets are read from their files at each connection."""

import os
import re
import ssl
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ticktrace_schemas.errors import BadInput
from ticktrace_transport.secret_files import errors_as_bad_input, read_secret, read_text

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
OAUTH = "OAUTHBEARER"
MSK_IAM = "AWS_MSK_IAM"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", OAUTH, MSK_IAM)
NOT_THE_BROKERS_AUTHORITY = (
    "has the clients' authority; the brokers' is in the Secret CLUSTER-cluster-ca-cert"
)

_USER_FLAGS = ("--sasl-username", "--sasl-password-file")
_NO_CERTIFICATE = "it has no certificate in PEM"
# While Strimzi replaces a cluster's ca.crt, the brokers' certificates are still of this one.
_STRIMZIS_OLD_AUTHORITY = "ca-????-??-??T??-??-??Z.crt"
_LOOPBACK_URL = r"http://(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?(/.*)?"
_EXTENSION = r"(?!auth=)[A-Za-z]+=[ -~]+"  # RFC 7628


@dataclass(frozen=True)
class KafkaSecurity:
    """The TLS and SASL settings for Kafka. Each field is the flag of the same name.

    It holds paths and no secret, so it is safe to print.
    """

    security_protocol: str = ""
    tls_ca_file: str = ""
    tls_cert_file: str = ""
    tls_key_file: str = ""
    tls_key_password_file: str = ""
    sasl_mechanism: str = ""
    sasl_username: str = ""
    sasl_password_file: str = ""
    sasl_token_file: str = ""
    sasl_token_url: str = ""
    sasl_scope: str = ""
    sasl_extensions: str = ""
    strimzi_user_dir: str = ""

    def __post_init__(self) -> None:
        if re.search(r"@|client_secret=", self.sasl_token_url):
            raise BadInput("--sasl-token-url takes no password; see docs/security.md")

    @property
    def protocol(self) -> str:
        """The protocol that is named, or else the one that the other settings imply.

        A password travels in the clear only if SASL_PLAINTEXT is asked for by name.
        """
        if self.security_protocol:
            return self.security_protocol.upper()
        if self._flags_set("sasl"):
            return "SASL_SSL"
        if self._flags_set("tls"):
            return "SSL"
        return "PLAINTEXT"

    @property
    def mechanism(self) -> str:
        """The SASL mechanism as Kafka spells it, or "" without one."""
        return self.sasl_mechanism.upper()

    @property
    def extensions(self) -> dict[str, str]:
        """What is sent beside an OAuth token, by name."""
        pairs = [pair.strip() for pair in self.sasl_extensions.split(",") if pair.strip()]
        for pair in pairs:
            if not re.fullmatch(_EXTENSION, pair):
                raise BadInput(f"--sasl-extensions has {pair!r}, expected NAME=VALUE")
        return dict(pair.split("=", 1) for pair in pairs)

    @property
    def sasl_advice(self) -> str:
        """What to look at when the brokers refuse this client."""
        if self.strimzi_user_dir:
            return "check that the KafkaUser of --strimzi-user-dir is ready, and of this cluster"
        if self.mechanism == MSK_IAM:
            return "check the AWS credentials, and that their policy has kafka-cluster:Connect"
        if self.mechanism == OAUTH:
            return "check the token's expiry, issuer, audience and scope, and --sasl-extensions"
        return "check --sasl-username, --sasl-password-file and --sasl-mechanism"

    def check(self) -> None:
        """Raises BadInput for settings that do not fit together. It reads no file."""
        protocol = self.protocol
        _check_choice("--security-protocol", protocol, PROTOCOLS)
        for prefix, needed in (("tls", "SSL"), ("sasl", "SASL")):
            flags = self._flags_set(prefix)
            if flags and needed not in protocol:
                raise BadInput(f"{flags[0]} is set, but --security-protocol is {protocol}")
        if self.strimzi_user_dir:
            self._check_beside_strimzi_user()
        elif "SASL" in protocol:
            self._check_sasl()

    def client_settings(self) -> dict[str, object]:
        """Reads the files, and returns keyword arguments for a client of kafka-python.

        They lack OAuth's provider of tokens. Raises BadInput for a wrong setting or file.
        """
        self.check()
        if self.strimzi_user_dir:
            return self._as_strimzi_user().client_settings()
        settings: dict[str, object] = {"security_protocol": self.protocol}
        if "SSL" in self.protocol:
            settings["ssl_context"] = self._tls_context()
        if "SASL" in self.protocol:
            settings["sasl_mechanism"] = self.mechanism
            if self.mechanism not in (OAUTH, MSK_IAM):
                settings["sasl_plain_username"] = self.sasl_username
                settings["sasl_plain_password"] = read_secret(self.sasl_password_file)
        return settings

    def token_endpoint_context(self) -> ssl.SSLContext:
        """Trusts the system's authorities, and the brokers' too. It has no client certificate."""
        context = ssl.create_default_context()
        if self.tls_ca_file:
            _trust(context, self.tls_ca_file)
        return context

    def _flags_set(self, prefix: str) -> list[str]:
        """Returns the flags that have a value, of the fields whose names begin with `prefix`."""
        names = (name for name, value in vars(self).items() if value and name.startswith(prefix))
        return ["--" + name.replace("_", "-") for name in names]

    def _check_sasl(self) -> None:
        mechanism = self.mechanism
        _check_choice("--sasl-mechanism", mechanism, MECHANISMS)
        needed: tuple[str, ...] = _USER_FLAGS
        optional: tuple[str, ...] = ()
        way = mechanism
        if mechanism == MSK_IAM:
            needed = ()
            if self.protocol != "SASL_SSL":
                raise BadInput(f"{MSK_IAM} needs TLS, but --security-protocol is {self.protocol}")
        elif mechanism == OAUTH and self.sasl_token_file:
            needed = ("--sasl-token-file",)
            optional = ("--sasl-extensions",)
            way = "--sasl-token-file"
        elif mechanism == OAUTH:
            self._check_token_url()
            optional = ("--sasl-token-url", "--sasl-scope", "--sasl-extensions")
            way = "--sasl-token-url"
        given = self._flags_set("sasl")
        if not set(needed) <= set(given):
            raise BadInput(f"{way} needs {' and '.join(needed)}")
        for flag in given:
            if flag not in ("--sasl-mechanism", *needed, *optional):
                raise BadInput(f"{flag} is set, but {way} has no use for it")
        _ = self.extensions  # It raises on a wrong one.

    def _check_token_url(self) -> None:
        url = self.sasl_token_url
        if not url:
            raise BadInput(f"{OAUTH} needs --sasl-token-file or --sasl-token-url")
        if not re.fullmatch(r"https?://[\w\[][!-~]*", url, re.ASCII):
            raise BadInput(f"--sasl-token-url is {url!r}, expected https://HOST/PATH")
        is_clear = url.startswith("http:") and not re.fullmatch(_LOOPBACK_URL, url)
        if is_clear and self.protocol != "SASL_PLAINTEXT":
            raise BadInput(f"--sasl-token-url is {url!r}, so the secret would travel in the clear")

    def _check_beside_strimzi_user(self) -> None:
        for flag in self._flags_set("sasl") + self._flags_set("tls"):
            if flag != "--tls-ca-file":
                raise BadInput(f"{flag} is set, but --strimzi-user-dir has the credentials")
        if self.tls_ca_file == f"{self.strimzi_user_dir}/ca.crt":
            raise BadInput(f"{self.tls_ca_file} {NOT_THE_BROKERS_AUTHORITY}")

    def _as_strimzi_user(self) -> Self:
        """The same settings by the other flags, from the keys of a KafkaUser's Secret."""
        folder = self.strimzi_user_dir
        login_file = f"{folder}/sasl.jaas.config"
        plain = replace(self, strimzi_user_dir="")
        if os.path.exists(f"{folder}/user.crt"):
            if plain.security_protocol and plain.protocol != "SSL":
                raise BadInput(
                    f"{folder} has a TLS user, but --security-protocol is {plain.protocol}"
                )
            return replace(
                plain, tls_cert_file=f"{folder}/user.crt", tls_key_file=f"{folder}/user.key"
            )
        if not os.path.exists(login_file):
            raise BadInput(
                f"{folder}: expected the keys of a KafkaUser's Secret, user.crt or sasl.jaas.config"
            )
        if plain.security_protocol and "SASL" not in plain.protocol:
            raise BadInput(
                f"{folder} has a SCRAM user, but --security-protocol is {plain.protocol}"
            )
        # The Secret has no key for the name, and its own name may have a prefix.
        name = re.search(r'\busername="([^"]+)"', read_text(login_file))
        if not name:
            raise BadInput(f'{login_file}: expected username="NAME" in it')
        return replace(
            plain,
            sasl_mechanism="SCRAM-SHA-512",
            sasl_username=name[1],
            sasl_password_file=f"{folder}/password",
        )

    def _tls_context(self) -> ssl.SSLContext:
        ca_file = Path(self.tls_ca_file)
        authorities = _certificates(self.tls_ca_file) if self.tls_ca_file else None
        with errors_as_bad_input(self.tls_ca_file, _NO_CERTIFICATE):
            context = ssl.create_default_context(cadata=authorities)
        if ca_file.name == "ca.crt":
            for path in ca_file.parent.glob(_STRIMZIS_OLD_AUTHORITY):
                _trust(context, str(path))
        if self.tls_cert_file:
            self._load_client_certificate(context)
        elif self.tls_key_file or self.tls_key_password_file:
            raise BadInput("a TLS key needs its certificate, --tls-cert-file")
        return context

    def _load_client_certificate(self, context: ssl.SSLContext) -> None:
        key_file = self.tls_key_file or self.tls_cert_file
        for path in (self.tls_cert_file, key_file):
            read_text(path)  # OpenSSL would not say which of the two it cannot open.
        password = ""  # With None, OpenSSL would ask the terminal for one.
        if self.tls_key_password_file:
            password = read_secret(self.tls_key_password_file)
        cause = (
            f"expected the key of the certificate {self.tls_cert_file}, both in PEM,"
            " and --tls-key-password-file if the key is encrypted"
        )
        with errors_as_bad_input(key_file, cause):
            context.load_cert_chain(self.tls_cert_file, key_file, password)


def _check_choice(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BadInput(f"{flag} is {value!r}, expected one of {', '.join(choices)}")


def _trust(context: ssl.SSLContext, path: str) -> None:
    with errors_as_bad_input(path, _NO_CERTIFICATE):
        context.load_verify_locations(cadata=_certificates(path))


def _certificates(path: str) -> str:
    # Bundles have comments in any language. OpenSSL skips those, but Python wants ASCII.
    ascii_text = read_text(path).encode("ascii", "ignore").decode()
    return ascii_text or "none"  # Empty text would mean the system's authorities.
