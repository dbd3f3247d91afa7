"""Who may ask: whoever has the token."""

import hmac
import secrets

from werkzeug import Request, Response

from ticktrace_schemas.errors import BadInput

_MIN_TOKEN_LENGTH = 16
_COOKIE_SECONDS = 30 * 86_400


def new_token() -> str:
    """A random token, for a server that was offered none."""
    return secrets.token_urlsafe(24)


class Token:
    """The secret that visitors have to show, and the cookie that stands for it."""

    def __init__(self, token: str, source: str) -> None:
        """`source` is the file that it came from, for the error about one that is too short."""
        self._token = token.strip().encode()
        if len(self._token) < _MIN_TOKEN_LENGTH or not token.isascii():
            raise BadInput(
                f"{source}: expected a token of {_MIN_TOKEN_LENGTH} or more ASCII characters"
            )
        # A host's cookies go to all its ports, so the cookie is not the token itself.
        self._cookie = hmac.new(self._token, b"cookie", "sha256").hexdigest()

    def matches(self, offered: str) -> bool:
        """Whether this text is the token. It takes constant time."""
        return hmac.compare_digest(offered.strip().encode(errors="replace"), self._token)

    def admits(self, request: Request) -> bool:
        """Whether a request has the token in its header or its address, or has the cookie."""
        scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
        cookie = request.cookies.get(_cookie_name(request), "").encode(errors="replace")
        is_bearer = scheme.lower() == "bearer" and self.matches(offered)
        is_linked = self.matches(request.args.get("token", ""))
        return is_bearer or is_linked or hmac.compare_digest(cookie, self._cookie.encode())

    def remember(self, request: Request, response: Response) -> None:
        """Sets the cookie. It is SameSite=Lax, so that a link from Grafana carries it."""
        is_https = request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(
            _cookie_name(request),
            self._cookie,
            max_age=_COOKIE_SECONDS,
            secure=is_https,
            httponly=True,
            samesite="Lax",
        )


def _cookie_name(request: Request) -> str:
    """The cookie is named after the port, so that two servers on one host each keep their own."""
    port = request.host.rpartition(":")[2]
    return f"ticktrace-{port}" if port.isdecimal() else "ticktrace"
