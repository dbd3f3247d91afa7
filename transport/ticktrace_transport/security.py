"""How a Kafka client proves who it is. Secrets are read from their files at each connection."""

import codecs
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ticktrace_schemas.errors import BadInput

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_LARGEST_FILE = 4 << 20


@dataclass(frozen=True)
class Security:
    """Holds paths and no secret, so it is safe to print. Each field is the flag of its name."""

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
        """A password travels in the clear only if SASL_PLAINTEXT is asked for by name."""
        implied = "SASL_SSL" if self._given("sasl") else "SSL" if self._given("tls") else None
        return self.security_protocol.upper() or implied or "PLAINTEXT"

    def client_settings(self) -> dict[str, object]:
        """For kafka-python. Raises BadInput for a setting or a file that is wrong."""
        protocol = _one_of("--security-protocol", self.protocol, PROTOCOLS)
        settings: dict[str, object] = {"security_protocol": protocol}
        for group, is_used in (("tls", "SSL" in protocol), ("sasl", "SASL" in protocol)):
            if not is_used and (flags := self._given(group)):
                raise BadInput(f"{flags[0]} is set, but --security-protocol is {protocol}")
        if "SSL" in protocol:
            settings["ssl_context"] = self._tls_context()
        if "SASL" in protocol:
            mechanism = _one_of("--sasl-mechanism", self.sasl_mechanism.upper(), MECHANISMS)
            if not (self.sasl_username and self.sasl_password_file):
                raise BadInput("SASL needs --sasl-username and --sasl-password-file")
            settings["sasl_mechanism"] = mechanism
            settings["sasl_plain_username"] = self.sasl_username
            settings["sasl_plain_password"] = read_secret(self.sasl_password_file)
        return settings

    def _given(self, group: str) -> list[str]:
        names = (name for name, value in vars(self).items() if value and name.startswith(group))
        return ["--" + name.replace("_", "-") for name in names]

    def _tls_context(self) -> ssl.SSLContext:
        authorities = None
        if self.tls_ca_file:  # Bundles have comments in any language, and OpenSSL skips those.
            authorities = _text(self.tls_ca_file).encode("ascii", "ignore").decode() or "none"
        with _reading(self.tls_ca_file, "it has no certificate in PEM"):
            context = ssl.create_default_context(cadata=authorities)
        if self.tls_cert_file:
            key_file = self.tls_key_file or self.tls_cert_file
            for path in (self.tls_cert_file, key_file):
                _text(path)  # OpenSSL would not say which of the two it cannot open.
            # Without a password, OpenSSL would ask the terminal for one.
            password = self.tls_key_password_file and read_secret(self.tls_key_password_file)
            cause = (
                f"expected the key of the certificate {self.tls_cert_file}, both in PEM,"
                " and --tls-key-password-file if the key is encrypted"
            )
            with _reading(key_file, cause):
                context.load_cert_chain(self.tls_cert_file, key_file, password)
        elif self.tls_key_file or self.tls_key_password_file:
            raise BadInput("a TLS key needs its certificate, --tls-cert-file")
        return context


def _one_of(flag: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise BadInput(f"{flag} is {value!r}, expected one of {', '.join(choices)}")
    return value


def read_secret(path: str) -> str:
    lines = [line for line in re.split("[\r\n]", _text(path)) if line.strip()]
    if len(lines) != 1:
        raise BadInput(f"{path}: expected a secret on one line, and it has {len(lines)}")
    return lines[0]


def _text(path: str) -> str:
    with _reading(path, "it is not text in UTF-8 or UTF-16"), open(path, "rb") as file:
        content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise BadInput(f"{path}: it has over {_LARGEST_FILE} bytes")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")


@contextmanager
def _reading(path: str, cause: str) -> Iterator[None]:
    """The original error is dropped, because a decoding error quotes the content."""
    try:
        yield
    except ValueError:
        raise BadInput(f"{path}: {cause}") from None
    except OSError as error:
        told = cause if isinstance(error, ssl.SSLError) else error.strerror
        raise BadInput(f"{path}: {told}") from None
