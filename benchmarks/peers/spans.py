"""Times `with ...: pass` for ticktrace and its peers in turn. Gives ns for each, by round."""

import json
import sys
import time
from contextlib import contextmanager, nullcontext

import ticktrace

ROUNDS, SPANS, WARM_ROUNDS = 20, 10_000, 15


def timed(span, count, then=lambda: None):
    """The time is that of every thread, so `then` can wait for work that was put off."""
    start = time.process_time_ns()
    for _ in range(count):
        with span("forward"):
            pass
    then()
    return (time.process_time_ns() - start) / count


def bare():
    start = time.process_time_ns()
    for _ in range(SPANS):
        with nullcontext():
            pass
    return (time.process_time_ns() - start) / SPANS


@contextmanager
def viztracer():
    from viztracer import VizTracer

    tracer, count = VizTracer(log_sparse=True, verbose=0), 2000  # It traces no calls.
    sys.setprofile(None)  # It has set one all the same, which would slow both sides.
    yield lambda: timed(tracer.log_event, count)
    tracer.parse()
    assert sum(event["ph"] == "X" for event in tracer.data["traceEvents"]) == ROUNDS * count


@contextmanager
def opentelemetry():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter, count = TracerProvider(), InMemorySpanExporter(), 500
    provider.add_span_processor(BatchSpanProcessor(exporter))

    def one_round():
        ns = timed(provider.get_tracer("bench").start_as_current_span, count, provider.force_flush)
        assert len(exporter.get_finished_spans()) == count
        exporter.clear()
        return ns

    yield one_round


@contextmanager
def record_function():
    import torch

    def one_round():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ns = timed(torch.profiler.record_function, 500)
        assert sum(event.name == "forward" for event in profile.events()) == 500
        return ns

    yield one_round


def compare(one_round):
    times = []
    for _ in range(ROUNDS):
        times.append((timed(ticktrace.span, SPANS), one_round()))
        assert ticktrace.flush(60)
        time.sleep(0.3)  # The workers may share a core's caches with this process.
    return times


for _ in range(WARM_ROUNDS):  # A page of the ring faults once, when it is first written.
    timed(ticktrace.span, SPANS)
    assert ticktrace.flush(60)
time.sleep(3)
found = {}
for name in sys.argv[2:]:
    with nullcontext(bare) if name == "nullcontext" else globals()[name]() as one_round:
        found[name] = compare(one_round)
with open(sys.argv[1], "w") as file:
    json.dump({"spans": (len(found) * ROUNDS + WARM_ROUNDS) * SPANS, "ns": found}, file)
