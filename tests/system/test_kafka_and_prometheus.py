"""The demo's job on a real broker, with each worker a process, scraped by a real Prometheus."""

import sys

import pytest

from tests.support.deployment import TICKTRACE, eventually, scrape, total
from tests.support.services import start_prometheus

RANKS, STEPS = 4, 150
# In each step: step, data, forward, backward, all_reduce, optimizer, the loss and the flow's end.
# For each batch: its span and the flow's start.
EVENTS = RANKS * STEPS * (8 + 2)


def owned(worker):
    return sum(sample.name == "ticktrace_worker_lag_records" for sample in scrape(worker.url))


def test_counts_in_prometheus_and_the_store_equal_what_the_job_emitted(
    on_kafka, prometheus_program
):
    on_kafka.command("topics", "create", "--partitions", "4")
    processors = [
        on_kafka.worker("process", stage)
        for stage in ("convert", "pair", "summarize")
        for _ in "12"
    ]
    others = [on_kafka.worker(*c.split()) for c in ("sink traces", "sink prometheus", "ship")]
    query = start_prometheus(on_kafka, prometheus_program, processors + others)
    eventually(lambda: query("sum(up)") == [9] and [*map(owned, processors)] == [2] * 6)

    job = [sys.executable, "-m", "ticktrace_cli.demo_job", STEPS]
    run = on_kafka.start(
        [*TICKTRACE, "run", "--job", "demo", "--", *job], TICKTRACE_SHIPPER="external"
    )
    emitted = 'sum(ticktrace_events_total{training_job="demo"})'
    assert eventually(lambda: query(emitted))[0] < EVENTS
    assert run.wait() == 0

    for expression, expected in {
        emitted: [EVENTS],
        "sum(ticktrace_events_dropped_total)": [0],
        "ticktrace_step_duration_seconds_count": [RANKS * STEPS],
        'ticktrace_span_duration_seconds_count{name="all_reduce"}': [RANKS * STEPS],
        'ticktrace_flow_latency_seconds_count{name="batch"}': [RANKS * STEPS],
        "ticktrace_rank_steps_total": [STEPS] * RANKS,
        'ticktrace_streams{state="finished"}': [2 * RANKS],
        "sum(ticktrace_store_rows_total)": [EVENTS + RANKS * STEPS],
        "sum(ticktrace_store_steps_total)": [RANKS * STEPS],
        "sum(ticktrace_worker_lag_records)": [0],
    }.items():
        eventually(lambda: query(expression) == expected)  # noqa: B023
    assert all(total(scrape(pair.url), "ticktrace_worker_events_total") for pair in processors[2:4])
    assert on_kafka.query(
        "SELECT count(*) AS rows, count(DISTINCT (stream, index, kind = 'flow')) AS identities"
        " FROM events"
    ) == [dict.fromkeys(("rows", "identities"), EVENTS + RANKS * STEPS)]
    assert len(on_kafka.export("demo").phase("f")) == RANKS * STEPS


@pytest.mark.slow
def test_a_backlog_is_drained_one_worker_at_a_time(on_kafka):
    on_kafka.command("topics", "create", "--partitions", "3")
    on_kafka.command(
        "run", "--job", "demo", "--", sys.executable, "-m", "ticktrace_cli.demo_job", 5
    )
    for worker in ("process convert", "process pair", "process summarize", "sink traces"):
        on_kafka.command(*worker.split(), "--drain")
    assert (on_kafka.count("kind != 'flow'"), on_kafka.count("kind = 'flow'")) == (200, 20)
    assert on_kafka.command("jobs").stderr == ""
    assert "set TICKTRACE_STORE" in on_kafka.command("jobs", "--store", "elsewhere").stderr
