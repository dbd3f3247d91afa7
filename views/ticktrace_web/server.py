"""Serves the web pages until Ctrl-C or SIGTERM."""

import logging
import re
import signal
from collections.abc import Callable

from waitress.server import create_server
from werkzeug import Request

from ticktrace_query import Traces
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.secret_files import read_secret
from ticktrace_web.access import Token, new_token
from ticktrace_web.app import App
from ticktrace_web.loopback import is_loopback

_THREADS = 16
_MAX_HEADER_BYTES = 64 << 10
_MAX_BODY_BYTES = 4 << 10
_MAX_BUFFERED_BYTES = 64 << 20  # Beyond it, a page would wait in a temporary file.


def serve(
    traces: Traces,
    *,
    host: str,
    port: int,
    token_file: str | None,
    perfetto_url: str,
    max_events: int,
    on_listening: Callable[[str], None],
) -> None:
    """`on_listening` gets the link to open, which has the token unless that is in a file."""
    if not (token_file or is_loopback(host)):
        raise BadInput(f"--host is {host}, which others can reach; give --token-file too")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s#]*)?", perfetto_url):
        raise BadInput(f"--perfetto-url is {perfetto_url!r}, expected an http or https address")
    secret = read_secret(token_file) if token_file else new_token()
    app = App(
        traces,
        Token(secret, token_file or ""),
        is_loopback_only=not token_file,
        perfetto_url=perfetto_url,
        max_events=max_events,
    )
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        server = create_server(
            Request.application(app.respond),
            host="127.0.0.1" if host == "localhost" else host,
            port=port,
            threads=_THREADS,
            max_request_header_size=_MAX_HEADER_BYTES,
            max_request_body_size=_MAX_BODY_BYTES,
            outbuf_overflow=_MAX_BUFFERED_BYTES,
            clear_untrusted_proxy_headers=False,
        )
    except (OSError, ValueError) as error:
        raise OSError(f"cannot listen on {host}:{port}: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The server ends on Ctrl-C.

    address = f"[{host}]" if ":" in host else host
    query = "" if token_file else f"?token={secret}"
    on_listening(f"http://{address}:{getattr(server, 'effective_port', port)}/{query}")
    server.run()
