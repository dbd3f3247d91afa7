"""How a Kafka client proves who it is. Secrets are read from their files at each connection."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_MAX_FILE_BYTES = 4 << 20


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

    def client_settings(self) -> dict[str, object]:
        """Reads the files, and returns keyword arguments for a client of kafka-python.

        Raises BadInput for a setting or a file that is wrong.
        """
        protocol = self.protocol
        _check_choice("--security-protocol", protocol, PROTOCOLS)
        uses_tls = "SSL" in protocol
        uses_sasl = "SASL" in protocol
        for prefix, is_used in (("tls", uses_tls), ("sasl", uses_sasl)):
            flags = self._flags_set(prefix)
            if flags and not is_used:
                raise BadInput(f"{flags[0]} is set, but --security-protocol is {protocol}")

        settings: dict[str, object] = {"security_protocol": protocol}
        if uses_tls:
            settings["ssl_context"] = self._tls_context()
        if uses_sasl:
            settings |= self._sasl_settings()
        return settings

    def _flags_set(self, prefix: str) -> list[str]:
        """Returns the flags that have a value, of the fields whose names begin with `prefix`."""
        names = (name for name, value in vars(self).items() if value and name.startswith(prefix))
        return ["--" + name.replace("_", "-") for name in names]

    def _sasl_settings(self) -> dict[str, object]:
        mechanism = self.sasl_mechanism.upper()
        _check_choice("--sasl-mechanism", mechanism, MECHANISMS)
        if not (self.sasl_username and self.sasl_password_file):
            raise BadInput("SASL needs --sasl-username and --sasl-password-file")
        return {
            "sasl_mechanism": mechanism,
            "sasl_plain_username": self.sasl_username,
            "sasl_plain_password": read_secret(self.sasl_password_file),
        }

    def _tls_context(self) -> ssl.SSLContext:
        authorities = None
        if self.tls_ca_file:
            # Bundles have comments in any language. OpenSSL skips those, but Python wants ASCII.
            ascii_text = _read_text(self.tls_ca_file).encode("ascii", "ignore").decode()
            authorities = ascii_text or "none"  # Empty text would mean the system's authorities.
        with _errors_as_bad_input(self.tls_ca_file, "it has no certificate in PEM"):
            context = ssl.create_default_context(cadata=authorities)
        if self.tls_cert_file:
            self._load_client_certificate(context)
        elif self.tls_key_file or self.tls_key_password_file:
            raise BadInput("a TLS key needs its certificate, --tls-cert-file")
        return context

    def _load_client_certificate(self, context: ssl.SSLContext) -> None:
        key_file = self.tls_key_file or self.tls_cert_file
        for path in (self.tls_cert_file, key_file):
            _read_text(path)  # OpenSSL would not say which of the two it cannot open.
        password = ""  # With None, OpenSSL would ask the terminal for one.
        if self.tls_key_password_file:
            password = read_secret(self.tls_key_password_file)
        cause = (
            f"expected the key of the certificate {self.tls_cert_file}, both in PEM,"
            " and --tls-key-password-file if the key is encrypted"
        )
        with _errors_as_bad_input(key_file, cause):
            context.load_cert_chain(self.tls_cert_file, key_file, password)


def read_secret(path: str) -> str:
    """Returns the one line of a file that is not blank. Raises BadInput, which never quotes it."""
    lines = [line for line in _read_text(path).split("\n") if line.strip()]
    if len(lines) != 1:
        raise BadInput(f"{path}: expected a secret on one line, and it has {len(lines)}")
    return lines[0]


def _check_choice(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BadInput(f"{flag} is {value!r}, expected one of {', '.join(choices)}")


def _read_text(path: str) -> str:
    with _errors_as_bad_input(path, "it is not text in UTF-8 or UTF-16"), open(path, "rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise BadInput(f"{path}: it has over {_MAX_FILE_BYTES} bytes")
        return encoding.decode(content)


@contextmanager
def _errors_as_bad_input(path: str, cause: str) -> Iterator[None]:
    """Raises BadInput with `cause` for wrong content, and with the system's reason for the rest.

    The original error is dropped, because a decoding error quotes the content.
    """
    try:
        yield
    except (ValueError, ssl.SSLError):
        raise BadInput(f"{path}: {cause}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
