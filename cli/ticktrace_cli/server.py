"""A worker's HTTP side: `/metrics`, `/healthz` and `/readyz`."""

import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from ticktrace_cli.workers import PortTaken
from ticktrace_schemas.metrics import BUCKETS_SECONDS, Metric, Sample

_BOUNDS = [*map(str, BUCKETS_SECONDS), "+Inf"]


class _Samples(Collector):
    def __init__(self, samples: Callable[[], Iterable[Sample]]) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Family]:
        by_metric: dict[Metric, list[Sample]] = defaultdict(list)
        for sample in self._samples():
            by_metric[sample.metric].append(sample)
        for metric, samples in by_metric.items():
            if metric.type == "histogram":
                histogram = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
                for _, labels, total, counts in samples:
                    buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                    histogram.add_metric(labels, buckets, total)
                yield histogram
            else:
                kind = CounterMetricFamily if metric.type == "counter" else GaugeMetricFamily
                family = kind(metric.name, metric.help, labels=metric.labels)
                for sample in samples:
                    family.add_metric(sample.labels, sample.value)
                yield family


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
    registry.register(_Samples(samples))
    ProcessCollector(registry=registry)
    metrics = make_wsgi_app(registry)

    def app(environ: dict[str, Any], start_response: Any) -> Any:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return metrics(environ, start_response)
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
