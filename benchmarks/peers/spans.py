"""Times `with ...: pass` for ticktrace and its peers in turn.

Its arguments are the path of the result, and names from PEERS. The result is JSON: how many spans
ticktrace has recorded, and by peer the ns of our span and of the peer's in each round.
"""

import json
import sys
import time
from contextlib import contextmanager, nullcontext

import ticktrace

ROUNDS = 20
WARM_UP_ROUNDS = 15
SPANS = 10_000  # in each round


def time_spans(span, count, flush=lambda: None):
    """Returns the CPU ns of one span, in all threads. `flush` waits for work that was put off."""
    start = time.process_time_ns()
    for _ in range(count):
        with span("forward"):
            pass
    flush()
    return (time.process_time_ns() - start) / count


def time_nullcontext():
    """Returns the CPU ns of a `with` block that does nothing."""
    start = time.process_time_ns()
    for _ in range(SPANS):
        with nullcontext():
            pass
    return (time.process_time_ns() - start) / SPANS


@contextmanager
def viztracer():
    """Yields a function that times a round of VizTracer's events."""
    from viztracer import VizTracer

    count = 2000
    tracer = VizTracer(log_sparse=True, verbose=0)  # It traces no calls.
    sys.setprofile(None)  # It has set one all the same, which would slow both sides.
    yield lambda: time_spans(tracer.log_event, count)
    tracer.parse()
    assert sum(event["ph"] == "X" for event in tracer.data["traceEvents"]) == ROUNDS * count


@contextmanager
def opentelemetry():
    """Yields a function that times a round of OpenTelemetry's spans, with their export."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    count = 500
    provider = TracerProvider()
    exporter = InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))

    def run_round():
        span = provider.get_tracer("bench").start_as_current_span
        ns = time_spans(span, count, flush=provider.force_flush)
        assert len(exporter.get_finished_spans()) == count
        exporter.clear()
        return ns

    yield run_round


@contextmanager
def record_function():
    """Yields a function that times a round of PyTorch's spans, while its profiler runs."""
    import torch

    count = 500

    def run_round():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ns = time_spans(torch.profiler.record_function, count)
        assert sum(event.name == "forward" for event in profile.events()) == count
        return ns

    yield run_round


def compare(run_round):
    """Returns the ns of our span and of a peer's, for each round."""
    times = []
    for _ in range(ROUNDS):
        times.append((time_spans(ticktrace.span, SPANS), run_round()))
        assert ticktrace.flush(60)
        time.sleep(0.3)  # The workers may share a core's caches with this process.
    return times


PEERS = {
    "nullcontext": lambda: nullcontext(time_nullcontext),
    "viztracer": viztracer,
    "opentelemetry": opentelemetry,
    "record_function": record_function,
}


def main(result_path, *peers):
    """Warms the ring up, compares with each peer, and writes the result."""
    for _ in range(WARM_UP_ROUNDS):  # A page of the ring faults once, when it is first written.
        time_spans(ticktrace.span, SPANS)
        assert ticktrace.flush(60)
    time.sleep(3)
    rounds_by_peer = {}
    for peer in peers:
        with PEERS[peer]() as run_round:
            rounds_by_peer[peer] = compare(run_round)
    span_count = (len(rounds_by_peer) * ROUNDS + WARM_UP_ROUNDS) * SPANS
    with open(result_path, "w") as file:
        json.dump({"spans": span_count, "ns": rounds_by_peer}, file)


main(*sys.argv[1:])
