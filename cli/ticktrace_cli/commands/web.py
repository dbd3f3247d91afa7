import logging
import re
import signal
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings, option, with_settings
from ticktrace_transport.security import read_secret
from ticktrace_web.loopback import is_loopback

_LARGEST_HEADERS, _LARGEST_BODY, _THREADS = 64 << 10, 4 << 10, 16
_IN_MEMORY = 64 << 20  # Beyond it, a page would wait in a temporary file.


@with_settings
def web(
    settings: Settings,
    host: Annotated[
        str, typer.Option(envvar="TICKTRACE_WEB_HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="TICKTRACE_WEB_LISTEN_PORT", help="0 is any.", min=0, max=65535)
    ] = 9465,
    token_file: Annotated[
        str | None, option("token-file", "A file with the token for visitors. Default: a new one.")
    ] = None,
    perfetto_url: Annotated[
        str, option("perfetto-url", "Where browsers get Perfetto's page.")
    ] = "https://ui.perfetto.dev",
    max_events: Annotated[
        int, option("max-events", "Most events in one trace.", min=100)
    ] = 1_000_000,
) -> None:
    """Serve the list of jobs, their reports and their traces, read-only."""
    from waitress.server import create_server
    from werkzeug import Request

    from ticktrace_web.access import Token, new_token
    from ticktrace_web.app import App

    if not (token_file or is_loopback(host)):
        raise BadInput(f"--host is {host}, which others can reach; give --token-file too")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s#]*)?", perfetto_url):
        raise BadInput(f"--perfetto-url is {perfetto_url!r}, expected an http or https address")
    secret = read_secret(token_file) if token_file else new_token()
    app = App(settings, Token(secret, token_file or ""), not token_file, perfetto_url, max_events)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        server = create_server(
            Request.application(app.respond),
            host="127.0.0.1" if host == "localhost" else host,
            port=port,
            threads=_THREADS,
            max_request_header_size=_LARGEST_HEADERS,
            max_request_body_size=_LARGEST_BODY,
            outbuf_overflow=_IN_MEMORY,
            clear_untrusted_proxy_headers=False,
        )
    except (OSError, ValueError) as error:
        raise OSError(f"cannot listen on {host}:{port}: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The server ends on Ctrl-C.
    shown = f"[{host}]" if ":" in host else host
    query = "" if token_file else f"?token={secret}"
    console.say(f"serving http://{shown}:{getattr(server, 'effective_port', port)}/{query}")
    server.run()
