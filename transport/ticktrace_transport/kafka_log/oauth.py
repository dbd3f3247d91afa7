"""Tokens for OAUTHBEARER: from a file that something else renews, or from a token endpoint."""

import base64
import http.client
import json
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from typing import Any

from kafka.errors import SaslAuthenticationFailedError
from kafka.net.sasl import register_sasl_mechanism
from kafka.net.sasl.oauth import AbstractTokenProvider, SaslMechanismOAuth

from ticktrace_schemas.errors import BadInput
from ticktrace_transport.secret_files import read_secret
from ticktrace_transport.security import OAUTH, KafkaSecurity

_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # RFC 6750
_TIMEOUT_SECONDS = 4  # A client's heartbeats wait meanwhile, and a session may be as short as 6 s.
_MAX_ANSWER_BYTES = 1 << 20
_UNSTATED_LIFE_SECONDS = 60
# A client authenticates again after 85% to 95% of what was left, and has to find a new token then.
_RENEWAL_SHARE = 0.75


def install() -> None:
    """Makes every client of this process say why a token is refused."""
    register_sasl_mechanism(OAUTH, _Mechanism, overwrite=True)


class _Mechanism(SaslMechanismOAuth):  # type: ignore[misc]
    """Fails at the broker's reason. The client waits for one more answer, and may lose it."""

    def receive(self, auth_bytes: bytes) -> None:
        if auth_bytes:
            reason = auth_bytes.decode(errors="replace")
            raise SaslAuthenticationFailedError(f"the token is refused: {reason}")
        super().receive(auth_bytes)


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Gives the clients a token at each authentication, on their own threads."""

    def __init__(self, security: KafkaSecurity) -> None:
        read_secret(security.sasl_token_file or security.sasl_password_file)
        self._security = security
        self._lock = threading.Lock()
        self._token = ""
        self._renew_at = 0.0
        self._expires_at = 0.0

    def token(self) -> str:
        """Returns the current token. Raises BadInput for a file, and OSError for the endpoint."""
        path = self._security.sasl_token_file
        if path:
            token = read_secret(path).strip()
            if not _TOKEN.fullmatch(token):
                raise BadInput(f"{path}: expected a bearer token and nothing else")
            return token
        with self._lock:
            if time.time() >= self._renew_at:
                try:
                    self._renew()
                except OSError:
                    if time.time() >= self._expires_at:
                        raise
            return self._token

    def extensions(self) -> dict[str, str]:
        """Returns what is sent beside the token."""
        return self._security.extensions

    def forget(self) -> None:
        """Drops a token that the brokers have refused, so that the next one is new."""
        self._renew_at = 0.0
        self._expires_at = 0.0

    def _renew(self) -> None:
        asked_at = time.time()
        answer = _ask_endpoint(self._security)
        token = answer.get("access_token")
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise OSError(f"{self._security.sasl_token_url} answers with no access_token")
        stated = str(answer.get("expires_in"))  # Some servers send it as text.
        is_stated = re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", stated)
        life_seconds = float(stated) if is_stated else _UNSTATED_LIFE_SECONDS
        self._token = token
        self._renew_at = asked_at + life_seconds * _RENEWAL_SHARE
        self._expires_at = asked_at + life_seconds


def _ask_endpoint(security: KafkaSecurity) -> dict[str, Any]:
    """Makes RFC 6749's request with client credentials. No error quotes the answer's free text."""
    url = security.sasl_token_url
    form = {"grant_type": "client_credentials"}
    if security.sasl_scope:
        form["scope"] = security.sasl_scope
    client = security.sasl_username, read_secret(security.sasl_password_file)
    basic = base64.b64encode(":".join(map(urllib.parse.quote_plus, client)).encode()).decode()
    request = urllib.request.Request(url, urllib.parse.urlencode(form).encode())
    request.add_header("Accept", "application/json")
    request.add_unredirected_header("Authorization", f"Basic {basic}")
    context = security.token_endpoint_context()
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=context) as answer:
            return _json_object(answer)
    except urllib.error.HTTPError as error:
        with error:
            code = str(_json_object(error).get("error", ""))
        cause = (
            f"HTTP {error.code}, {code}"
            if re.fullmatch(r"[a-z_]{1,40}", code)
            else f"HTTP {error.code}"
        )
        advice = "check --sasl-token-url, --sasl-username, --sasl-password-file and --sasl-scope"
        raise OSError(f"{url} gives no token ({cause}); {advice}") from None
    except OSError as error:
        raise OSError(f"{url} cannot be reached: {getattr(error, 'reason', error)}") from None
    except http.client.HTTPException as error:
        raise OSError(f"{url} cannot be reached: {type(error).__name__}") from None


def _json_object(answer: Any) -> dict[str, Any]:
    """Returns the object in an answer's body, or an empty one if that has something else."""
    with suppress(ValueError, RecursionError):
        found = json.loads(answer.read(_MAX_ANSWER_BYTES))
        if isinstance(found, dict):
            return found
    return {}
