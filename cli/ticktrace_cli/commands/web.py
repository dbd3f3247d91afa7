"""`ticktrace web`."""

from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_settings.settings import Settings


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
    from ticktrace_query import Traces
    from ticktrace_web.server import serve

    serve(
        Traces(settings),
        host=host,
        port=port,
        token_file=token_file,
        perfetto_url=perfetto_url,
        max_events=max_events,
        on_listening=lambda link: console.say(f"serving {link}"),
    )
