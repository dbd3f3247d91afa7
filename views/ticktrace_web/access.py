"""Who may ask: whoever has the token."""

import hmac
import secrets

from werkzeug import Request, Response

from ticktrace_schemas.errors import BadInput

SHORTEST_TOKEN = 16
_COOKIE_SECONDS = 30 * 86_400


def new_token() -> str:
    return secrets.token_urlsafe(24)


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
        cookie = request.cookies.get(_cookie_name(request), "").encode(errors="replace")
        is_bearer = scheme.lower() == "bearer" and self.matches(given)
        is_linked = self.matches(request.args.get("token", ""))
        return is_bearer or is_linked or hmac.compare_digest(cookie, self._cookie.encode())

    def remember(self, request: Request, response: Response) -> None:
        """Lax, so that a link from Grafana carries it."""
        is_https = request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(
            _cookie_name(request),
            self._cookie,
            _COOKIE_SECONDS,
            secure=is_https,
            httponly=True,
            samesite="Lax",
        )


def _cookie_name(request: Request) -> str:
    """Servers on two ports of one host would replace each other's."""
    port = request.host.rpartition(":")[2]
    return f"ticktrace-{port}" if port.isdecimal() else "ticktrace"
