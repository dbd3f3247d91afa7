"""Who may ask: anyone with the token, or without one, anyone on this host."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from werkzeug import Request, Response

from ticktrace_schemas.errors import BadInput

SHORTEST_TOKEN = 16
_COOKIE, _COOKIE_SECONDS = "ticktrace", 30 * 86_400


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_addressed_to_loopback(request: Request) -> bool:
    """A page from elsewhere can point its own name at 127.0.0.1, but has to send that name."""
    try:
        return is_loopback(urlsplit(f"//{request.host}").hostname or "")
    except ValueError:
        return False


class Token:
    def __init__(self, token: str, source: str) -> None:
        self._token = token.strip().encode()
        if len(self._token) < SHORTEST_TOKEN or not token.isascii():
            raise BadInput(
                f"{source}: expected a token of {SHORTEST_TOKEN} or more ASCII characters"
            )
        # A host's cookies go to all its ports, so the cookie is not the token itself.
        self._cookie = hmac.new(self._token, b"cookie", "sha256").hexdigest()

    def matches(self, given: str) -> bool:
        return hmac.compare_digest(given.strip().encode(errors="replace"), self._token)

    def admits(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        cookie = request.cookies.get(_COOKIE, "").encode(errors="replace")
        is_bearer = scheme.lower() == "bearer" and self.matches(given)
        return is_bearer or hmac.compare_digest(cookie, self._cookie.encode())

    def remember(self, request: Request, response: Response) -> None:
        """Lax, so that a link from Grafana carries it."""
        is_https = request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(
            _COOKIE, self._cookie, _COOKIE_SECONDS, secure=is_https, httponly=True, samesite="Lax"
        )
