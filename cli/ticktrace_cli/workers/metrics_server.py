"""A worker's HTTP side: `/metrics`, `/healthz` and `/readyz`."""

import gzip
import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from waitress import wasyncore
from waitress.server import create_server
from werkzeug import Request, Response
from werkzeug.routing import Map, Rule

from ticktrace_cli.workers import exposition
from ticktrace_schemas.metrics import Sample
from ticktrace_web.loopback import is_addressed_to_loopback, is_loopback

_THREADS = 4  # A health check is answered while scrapes are under way.
_POLL_SECONDS = 1  # Waitress closes idle connections between polls.
_MAX_BODY_BYTES = 4 << 10
_MAX_BUFFERED_BYTES = 1 << 30  # Beyond it, an answer would wait in a temporary file.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@contextmanager
def listening(
    host: str,
    port: int,
    samples: Callable[[], Iterable[Sample]],
    checks: dict[str, Callable[[], bool]],
) -> Iterator[int]:
    """Serves on a thread, and gives the port. `checks` are paths that answer 200 or 503."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    address, port, *_ = listener.getsockname()

    process_metrics = CollectorRegistry()
    ProcessCollector(registry=process_metrics)
    scrape = partial(_scrape, samples, process_metrics, is_loopback(address))
    rules = [Rule(path, endpoint=partial(_check, check)) for path, check in checks.items()]
    routes = Map([Rule("/metrics", endpoint=scrape), *rules]).bind("")

    def respond(request: Request) -> Any:
        handler, _ = routes.match(request.path)  # Werkzeug answers its NotFound with 404.
        return handler(request)

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    channels: dict[int, Any] = {}
    server: Any = create_server(
        Request.application(respond),
        map=channels,
        sockets=[listener],
        threads=_THREADS,
        max_request_body_size=_MAX_BODY_BYTES,
        outbuf_overflow=_MAX_BUFFERED_BYTES,
    )
    stopping = threading.Event()

    def serve() -> None:
        while not stopping.is_set():
            # A shipper has more descriptors than `select` takes.
            wasyncore.loop(_POLL_SECONDS, use_poll=True, map=channels, count=1)

    thread = threading.Thread(target=serve, name="metrics", daemon=True)
    thread.start()
    try:
        yield port
    finally:
        server.task_dispatcher.shutdown()
        stopping.set()
        server.pull_trigger()
        thread.join()
        # Only now is no thread polling the sockets, or about to write to the trigger's pipe.
        wasyncore.close_all(channels)


def _scrape(
    samples: Callable[[], Iterable[Sample]],
    process_metrics: CollectorRegistry,
    is_loopback_only: bool,
    request: Request,
) -> Response:
    if is_loopback_only and not is_addressed_to_loopback(request.headers.get("Host", "localhost")):
        return Response("on loopback, the address has to be localhost; see --metrics-host\n", 403)
    body = exposition.text(samples()) + generate_latest(process_metrics)
    if not request.accept_encodings["gzip"]:
        return Response(body, content_type=_CONTENT_TYPE)
    compressed = gzip.compress(body, compresslevel=1)
    return Response(compressed, headers={"Content-Encoding": "gzip"}, content_type=_CONTENT_TYPE)


def _check(passes: Callable[[], bool], request: Request) -> Response:
    return Response("OK\n") if passes() else Response("Service Unavailable\n", 503)
