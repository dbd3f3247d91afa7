"""A worker's HTTP side: `/metrics`, `/healthz` and `/readyz`."""

import gzip
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.exposition import ThreadingWSGIServer, gzip_accepted

from ticktrace_cli.workers import exposition
from ticktrace_cli.workers.group import PortTaken
from ticktrace_schemas.metrics import Sample
from ticktrace_web.loopback import is_addressed_to_loopback, is_loopback


class _Quiet(WSGIRequestHandler):
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def listening(
    host: str,
    port: int,
    samples: Callable[[], Iterable[Sample]],
    checks: dict[str, Callable[[], bool]],
) -> Iterator[int]:
    """Serves on a thread, and gives the port. `checks` are paths that answer 200 or 503."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)

    def app(environ: dict[str, Any], start_response: Any) -> Any:
        path = environ["PATH_INFO"]
        is_foreign = not is_addressed_to_loopback(environ.get("HTTP_HOST", "localhost"))
        if path == "/metrics" and is_foreign and is_loopback(str(server.server_address[0])):
            start_response("403 Forbidden", [("Content-Type", "text/plain")])
            return [b"on loopback, the address has to be localhost; see --metrics-host\n"]
        if path == "/metrics":
            body = exposition.text(samples()) + generate_latest(registry)
            headers = [("Content-Type", "text/plain; version=0.0.4; charset=utf-8")]
            if gzip_accepted(environ.get("HTTP_ACCEPT_ENCODING", "")):
                body, headers = gzip.compress(body, 1), [*headers, ("Content-Encoding", "gzip")]
            start_response("200 OK", headers)
            return [body]
        status = "404 Not Found"
        if path in checks:
            status = "200 OK" if checks[path]() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [status[4:].encode() + b"\n"]

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = make_server(host, port, app, Server, _Quiet)
    except OSError as error:
        cause = f"cannot listen on {host}:{port}: {error.strerror}; choose another --metrics-port"
        raise PortTaken(cause) from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
