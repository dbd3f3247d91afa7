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

from kafka.errors import (
    AuthorizationError,
    KafkaError,
    KafkaTimeoutError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_transport.kafka_log import internals
from ticktrace_transport.security import MSK_IAM, OAUTH, KafkaSecurity

TIMEOUT_MS = 10_000  # for one request to a broker
HUNG_SECONDS = 90.0  # well past the longest timeout that any call is given
_HANG_CHECK_SECONDS = 1
_CONNECT_SECONDS = 3
_DEFAULT_PORT = 9092
_MAX_ERROR_CHARACTERS = 500
_BROKER_ADDRESS = re.compile(r"\[?(?P<host>.+?)\]?(?::(?P<port>[0-9]+))?")
_SASL_ERRORS = (SaslAuthenticationFailedError, UnsupportedSaslMechanismError)

_last_sasl_error: deque[Exception] = deque(maxlen=1)  # The clients' own threads add to it.


class KafkaClients:
    """Makes the clients of one KafkaLog, and guards the calls to them against errors and hangs."""

    def __init__(self, brokers: str, security: KafkaSecurity) -> None:
        security.client_settings()  # A wrong setting is refused now, not at the first call.
        internals.limit_batch_expansion()
        internals.divert_connection_log(_note_sasl_error)
        internals.keep_requests_out_of_logs()
        self._brokers = [broker.strip() for broker in brokers.split(",")]
        self._security = security
        self._tokens: Any = None
        if security.mechanism == OAUTH:
            from ticktrace_transport.kafka_log import oauth

            oauth.install()
            self._tokens = oauth.TokenProvider(security)
        if security.mechanism == MSK_IAM:
            from ticktrace_transport.kafka_log import msk_iam

            msk_iam.install()
        self._event_loops: weakref.WeakSet[Any] = weakref.WeakSet()
        self._call_began_at: float | None = None  # None between calls
        self._hang_watcher: threading.Thread | None = None

    def make(self, client_class: Any, **settings: object) -> Any:
        """Connects a new producer, consumer or admin client. Call it within `guard()`."""
        security_settings = self._security.client_settings()
        self._check_reachable(security_settings.get("ssl_context"))
        self._check_credentials()
        _last_sasl_error.clear()
        try:
            client = client_class(
                bootstrap_servers=self._brokers,
                client_id="ticktrace",
                bootstrap_timeout_ms=TIMEOUT_MS,
                reconnect_backoff_max_ms=2000,
                sasl_oauth_token_provider=self._tokens,
                **security_settings,
                **settings,
            )
        except KafkaTimeoutError:
            if _last_sasl_error:
                raise _last_sasl_error.pop() from None
            protocol = str(security_settings["security_protocol"])
            raise OSError(_explain_silence(protocol, self._security.sasl_advice)) from None
        self._event_loops.add(internals.event_loop(client))
        return client

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turns any error in the block into RetryLater, and interrupts a call in it that hangs.

        The clients raise more than KafkaError when a broker goes away. Blocks may be nested.
        """
        is_nested = self._call_began_at is not None
        self._call_began_at = time.monotonic()
        if self._hang_watcher is None:
            self._hang_watcher = threading.Thread(
                target=_watch_for_hangs, args=(weakref.ref(self),), daemon=True
            )
            self._hang_watcher.start()
        try:
            yield
        except RetryLater:
            raise
        except Exception as error:
            if self._tokens and isinstance(error, _SASL_ERRORS):
                self._tokens.forget()
            cause = _explain(error, self._security.sasl_advice)
            raise RetryLater(f"Kafka at {','.join(self._brokers)}: {cause}") from error
        finally:
            self._call_began_at = time.monotonic() if is_nested else None

    def interrupt_if_hung(self) -> None:
        """Makes the call in progress raise, if it has taken longer than HUNG_SECONDS."""
        began_at = self._call_began_at
        if began_at and time.monotonic() - began_at > HUNG_SECONDS:
            for loop in list(self._event_loops):
                with suppress(Exception):
                    internals.stop_event_loop(loop, timeout_ms=1000)

    def _check_credentials(self) -> None:
        """Raises unless a token or a signature can be had. A client would only time out."""
        if self._tokens:
            self._tokens.token()
        if self._security.mechanism == MSK_IAM:
            from ticktrace_transport.kafka_log import msk_iam

            host, _ = _host_and_port(self._brokers[0])
            msk_iam.sign_in_message(host)

    def _check_reachable(self, tls_context: object) -> None:
        """Raises the first broker's OSError unless some broker takes a connection.

        A client hides why it cannot connect, and takes its whole timeout to say so.
        """
        errors: list[OSError] = []
        for broker in self._brokers:
            host, port = _host_and_port(broker)
            try:
                with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
                    if isinstance(tls_context, ssl.SSLContext):
                        _check_handshake(tls_context, connection, host)
                return
            except OSError as error:
                errors.append(error)
        raise errors[0]


def _host_and_port(broker: str) -> tuple[str, int]:
    match = _BROKER_ADDRESS.fullmatch(broker)
    assert match
    return match["host"], int(match["port"] or _DEFAULT_PORT)


def _check_handshake(context: ssl.SSLContext, connection: socket.socket, host: str) -> None:
    try:
        context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        advice = "check --tls-ca-file, and that --brokers has a name that is in the certificate"
        raise OSError(f"its certificate is refused ({error.verify_message}); {advice}") from None
    except OSError as error:
        raise OSError(f"the TLS handshake failed ({error}); does this port speak TLS?") from None


def _note_sasl_error(record: logging.LogRecord) -> bool:
    """A logging filter that keeps any SASL error in the record, and drops the record itself."""
    for argument in record.args or ():
        if isinstance(argument, _SASL_ERRORS):
            _last_sasl_error.append(argument)
    return False


def _watch_for_hangs(reference: "weakref.ref[KafkaClients]") -> None:
    """Runs on its own thread, until nothing else refers to the clients."""
    while clients := reference():
        clients.interrupt_if_hung()
        del clients
        time.sleep(_HANG_CHECK_SECONDS)


def _explain_silence(protocol: str, sasl_advice: str) -> str:
    message = (
        f"it takes connections but does not answer over {protocol}; it is starting,"
        " or it needs another --security-protocol, a --tls-cert-file or a --sasl-mechanism"
    )
    if "SASL" in protocol:
        message += f"; {sasl_advice}"
    return message


def _explain(error: Exception, sasl_advice: str) -> str:
    """Describes a client's error in one line, with advice where there is any."""
    text = internals.broker_message(error)
    if text is None:
        text = str(error)[:_MAX_ERROR_CHARACTERS] or type(error).__name__
    if isinstance(error, _SASL_ERRORS):
        return f"{internals.without_error_names(text)}; {sasl_advice}"
    if isinstance(error, AuthorizationError):
        return f"{text}; this user lacks an ACL, see docs/security.md"
    if isinstance(error, BadInput | OSError | KafkaError):
        return text
    return f"{text} ({type(error).__name__} in the client)"
