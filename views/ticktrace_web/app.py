"""The routes, as a WSGI application."""

import io
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import resources
from urllib.parse import urlencode

from werkzeug import Request, Response
from werkzeug.utils import redirect, send_file

from ticktrace_cli import console
from ticktrace_query import _job_list, _report, _source
from ticktrace_reports import trace_file
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings.settings import Settings
from ticktrace_store.reader import TooMany
from ticktrace_store.selection import Patterns
from ticktrace_store.traces import WRITERS
from ticktrace_web import pages, selection
from ticktrace_web.access import Token
from ticktrace_web.loopback import is_addressed_to_loopback
from ticktrace_web.selection import TraceSelection

AT_ONCE = 2
_WAIT_SECONDS = 20
_FITTED = 4  # A trace that is fitted aims this far below the limit: paces are not even.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'; form-action 'self'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES = {_source.NotFound: 404, TooMany: 413, BadInput: 400}


class App:
    def __init__(
        self, settings: Settings, token: Token, is_local: bool, perfetto_url: str, most_events: int
    ) -> None:
        """With `is_local`, it answers only what is addressed to loopback."""
        self._settings, self._token = settings, token
        self._is_local = is_local
        self._perfetto_url, self._most_events = perfetto_url, most_events
        self._turns = threading.Semaphore(AT_ONCE)
        self._routes: dict[str, Callable[[Request], Response]] = {
            "/": self._jobs,
            "/report": self._report,
            "/trace": self._trace,
            "/trace.js": self._script,
            "/export": self._export,
        }

    def respond(self, request: Request) -> Response:
        try:
            response = self._route(request)
        except (BadInput, RetryLater, OSError) as error:
            statuses = (code for kind, code in _STATUSES.items() if isinstance(error, kind))
            response = _refuse(request, next(statuses, 503), str(error))
        response.headers.update(_HEADERS)
        return response

    def _route(self, request: Request) -> Response:
        if request.path == "/healthz":
            return Response("OK\n")
        if self._is_local and not is_addressed_to_loopback(request.host):
            return _refuse(request, 403, "without --token-file, the address has to be localhost")
        if request.path not in self._routes:
            return _refuse(request, 404, "there is no such page")
        if request.method == "POST":
            return _sign_in(request, self._token, request.form.get("token", ""))
        if request.method not in ("GET", "HEAD"):
            return Response("this server only reads\n", 405, {"Allow": "GET, HEAD"})
        if "token" in request.args and _is_browser(request):
            return _sign_in(request, self._token, request.args["token"])
        if not self._token.admits(request):
            return _ask_for_token(request, was_wrong=False)
        return self._routes[request.path](request)

    @contextmanager
    def _reading(self) -> Iterator[list[str]]:
        """Few read at once, which bounds the memory. Gives what a command would have warned of."""
        if not self._turns.acquire(timeout=_WAIT_SECONDS):
            raise RetryLater("the server is busy with other requests; try again")
        try:
            with console.collecting() as notes:
                yield notes
        finally:
            self._turns.release()

    def _jobs(self, request: Request) -> Response:
        every = "all" in request.args
        with self._reading() as notes:
            return _html(pages.job_list(_job_list.rows(self._settings, every), every, notes))

    def _report(self, request: Request) -> Response:
        wanted = TraceSelection.parse(request.args)
        with self._reading() as notes:
            made = _report.of_store(self._settings, *wanted.open(self._settings), wanted.query)
            return _html(pages.report(made, request.args, notes))

    def _trace(self, request: Request) -> Response:
        TraceSelection.parse(request.args)
        return _html(pages.trace(request.args, self._perfetto_url))

    def _script(self, request: Request) -> Response:
        script = resources.files(__package__).joinpath("trace.js").read_text()
        return Response(script, mimetype="text/javascript")

    def _export(self, request: Request) -> Response:
        wanted, file = TraceSelection.parse(request.args), io.BytesIO()
        if (suffix := "." + request.args.get("format", "pftrace")) not in WRITERS:
            known = ", ".join(suffix[1:] for suffix in WRITERS)
            raise BadInput(f"format is {suffix[1:]!r}, expected one of {known}")
        with self._reading() as notes:
            reader, attempt = wanted.open(self._settings)
            query = replace(wanted.of(attempt), most_rows=self._most_events)
            if "fit" in request.args:
                query = selection.narrowed(query, self._most_events // _FITTED)
            if not trace_file.draw(file, WRITERS[suffix], reader, query, Patterns([], [])).counts:
                raise _source.NotFound(f"{attempt} has no events in this selection")
        file.seek(0)
        response = send_file(
            file, request.environ, "application/octet-stream", True, f"trace{suffix}"
        )
        response.headers["Ticktrace-Notes"] = json.dumps([note[:500] for note in notes])
        return response


def _html(page: str, status: int = 200) -> Response:
    return Response(page, status, mimetype="text/html")


def _is_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("Accept", "")


def _refuse(request: Request, status: int, message: str) -> Response:
    if _is_browser(request):
        return _html(pages.refusal(message), status)
    return Response(console.printable(message) + "\n", status)


def _ask_for_token(request: Request, was_wrong: bool) -> Response:
    response = Response("send the token as `Authorization: Bearer TOKEN`\n", 401)
    if _is_browser(request):
        response = _html(pages.sign_in(was_wrong), 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _sign_in(request: Request, token: Token, given: str) -> Response:
    """Leads on to the same address without the token, so that it can be passed on."""
    if not token.matches(given):
        return _ask_for_token(request, was_wrong=True)
    rest = {name: value for name, value in request.args.items() if name != "token"}
    response = redirect(f".{request.path}?{urlencode(rest)}".rstrip("?"), 303)
    token.remember(request, response)
    return response
