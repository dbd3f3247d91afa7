"""Makes kafka-python's clients, and turns whatever goes wrong in them into RetryLater."""

import logging
import re
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import kafka
from kafka.errors import (
    AuthorizationError,
    KafkaError,
    KafkaTimeoutError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_transport.kafka_log import batches
from ticktrace_transport.security import Security

WAIT_MS = 10_000
HUNG_SECONDS = 90.0  # well past the longest timeout that any call is given
_REFUSALS = SaslAuthenticationFailedError, UnsupportedSaslMechanismError
_CHECK_SASL = "check --sasl-username, --sasl-password-file and --sasl-mechanism"
_CONNECT_SECONDS, _DEFAULT_PORT = 3, 9092
_refusals: deque[Exception] = deque(maxlen=1)


class Clients:
    def __init__(self, brokers: str, security: Security) -> None:
        security.client_settings()  # A wrong setting is refused now, not at the first call.
        batches.install()
        connections = logging.getLogger("kafka.net.manager")
        connections.setLevel(logging.WARNING)
        connections.addFilter(_note_refusal)
        self._brokers = [broker.strip() for broker in brokers.split(",")]
        self._security = security
        self._loops: weakref.WeakSet[Any] = weakref.WeakSet()
        self._called_at: float | None = None
        self._watchdog: threading.Thread | None = None

    def make(self, kind: Any, **settings: object) -> Any:
        secured = self._security.client_settings()
        self._knock(secured.get("ssl_context"))
        _refusals.clear()
        try:
            client = kind(
                bootstrap_servers=self._brokers,
                client_id="ticktrace",
                bootstrap_timeout_ms=WAIT_MS,
                reconnect_backoff_max_ms=2000,
                **secured,
                **settings,
            )
        except KafkaTimeoutError:
            if _refusals:
                raise _refusals.pop() from None
            protocol = self._security.protocol
            raise OSError(
                f"it takes connections but does not answer over {protocol}; it is starting,"
                " or it needs another --security-protocol, a --tls-cert-file or a --sasl-mechanism"
                + f"; {_CHECK_SASL}"
                * ("SASL" in protocol)
            ) from None
        manager = (client._sender._client if kind is kafka.KafkaProducer else client)._manager
        self._loops.add(manager._net)
        return client

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around calls to the clients. They raise more than KafkaError when a broker goes away."""
        outer, self._called_at = self._called_at, time.monotonic()
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True)
            self._watchdog.start()
        try:
            yield
        except RetryLater:
            raise
        except Exception as error:
            raise RetryLater(f"Kafka at {','.join(self._brokers)}: {_explain(error)}") from error
        finally:
            self._called_at = outer and time.monotonic()

    def break_if_hung(self) -> None:
        """Stopping a client's event loop makes the call that waits on it raise."""
        called_at = self._called_at
        if called_at and time.monotonic() - called_at > HUNG_SECONDS:
            for loop in list(self._loops):
                with suppress(Exception):
                    loop.stop(timeout_ms=1000)

    def _knock(self, tls: object) -> None:
        """The client hides why it cannot connect, and takes its whole timeout to say so."""
        failures: list[OSError] = []
        for broker in self._brokers:
            match = re.fullmatch(r"\[?(.+?)\]?(?::([0-9]+))?", broker)
            assert match
            address = match[1], int(match[2] or _DEFAULT_PORT)
            try:
                with socket.create_connection(address, _CONNECT_SECONDS) as connection:
                    if isinstance(tls, ssl.SSLContext):
                        _shake_hands(tls, connection, address[0])
                return
            except OSError as error:
                failures.append(error)
        raise failures[0]


def _shake_hands(tls: ssl.SSLContext, connection: socket.socket, host: str) -> None:
    try:
        tls.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        fix = "check --tls-ca-file, and that --brokers has a name that is in the certificate"
        raise OSError(f"its certificate is refused ({error.verify_message}); {fix}") from None
    except OSError as error:
        raise OSError(f"the TLS handshake failed ({error}); does this port speak TLS?") from None


def _note_refusal(record: logging.LogRecord) -> bool:
    """A client that is refused at its start only logs that, and then raises a timeout."""
    _refusals.extend(a for a in record.args or () if isinstance(a, _REFUSALS))
    return False


def _watch(reference: "weakref.ref[Clients]") -> None:
    while clients := reference():
        clients.break_if_hung()
        del clients
        time.sleep(1)


def _explain(error: Exception) -> str:
    # An admin error prints its whole request and response around the broker's sentence.
    told = re.search(r"error_message=(['\"])(.+?)\1", str(error))
    text = told[2] if told else str(error)[:500] or type(error).__name__
    if isinstance(error, _REFUSALS):
        return f"{text.rpartition('Error: ')[2]}; {_CHECK_SASL}"
    if isinstance(error, AuthorizationError):
        return f"{text}; this user lacks an ACL, see docs/security.md"
    explains_itself = isinstance(error, BadInput | OSError | KafkaError)
    return text if explains_itself else f"{text} ({type(error).__name__} in the client)"
