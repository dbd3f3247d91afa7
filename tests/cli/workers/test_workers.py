import urllib.error
import urllib.request
from pathlib import Path

import pytest

from devtools.broker import broker, free_port
from tests.support.deployment import eventually, scrape, total

FLOWS = """
    import sys
    for line in sys.stdin:
        for half in line.split():
            getattr(ticktrace, f"flow_{half}")("key")
        print(ticktrace.flush(60), flush=True)
    """


def status(url):
    try:
        with urllib.request.urlopen(url) as response:
            return response.status
    except urllib.error.HTTPError as error:
        error.close()
        return error.code


def emit(process, halves):
    print(halves, file=process.stdin, flush=True)
    assert process.stdout.readline() == "True\n"


@pytest.mark.slow
def test_a_worker_without_its_topics_is_healthy_but_not_ready(on_kafka):
    worker = on_kafka.worker("process", "convert")
    assert [status(f"{worker.url}/{path}") for path in ("healthz", "readyz", "x")] == [
        200,
        503,
        404,
    ]
    on_kafka.command("topics", "create", "--partitions", "2")
    eventually(lambda: status(f"{worker.url}/readyz") == 200)
    lags = [s for s in scrape(worker.url) if s.name == "ticktrace_worker_lag_records"]
    assert [(s.labels["partition"], s.value) for s in lags] == [("0", 0), ("1", 0)]


@pytest.mark.slow
def test_a_start_outlives_the_pair_worker_that_held_it(either):
    either.command("topics", "create", "--partitions", "2")
    either.worker("process", "convert")
    either.worker("ship")
    first = either.worker("process", "pair")
    trainer = either.start(either.script(FLOWS))
    emit(trainer, "start")
    eventually(lambda: total(scrape(first.url), "ticktrace_pair_held_halves") == 1)
    first.kill()
    emit(trainer, "end")
    either.command("serve", "--drain")
    assert either.count("kind = 'flow'") == 1


@pytest.mark.slow
def test_an_idle_partition_pairs_after_the_grace_and_expires_after_the_window(local):
    server = local.worker("serve", "--grace-seconds", "0.2", "--window-seconds", "1")
    trainer = local.start(local.script(FLOWS))
    emit(trainer, "start end")
    eventually(lambda: total(scrape(server.url), "ticktrace_flow_latency_seconds_count") == 1)
    eventually(lambda: total(scrape(server.url), "ticktrace_pair_held_halves") == 0)
    emit(trainer, "end")
    eventually(lambda: total(scrape(server.url), "ticktrace_pair_unpaired_halves_total") == 1)
    assert total(scrape(server.url), "ticktrace_worker_cpu_seconds_total", stage="convert") > 0
    server.terminate()
    assert server.wait() == 0
    assert (local.count("kind = 'flow'"), local.count()) == (1, 4)


def test_a_worker_listens_on_loopback_alone(local):
    port = int(local.worker("serve").url.rpartition(":")[2])
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [s[1] for s in sockets if s[1].endswith(f":{port:04X}") and s[3] == "0A"]
    assert listening == [f"0100007F:{port:04X}"]


def test_on_loopback_metrics_are_refused_to_a_page_that_has_pointed_its_own_name_there(local):
    url = local.worker("sink", "prometheus").url
    hosts = ("localhost:9464", "127.0.0.1", "[::1]:1", "elsewhere.example", "localhost.example:80")
    asked = [urllib.request.Request(f"{url}/metrics", headers={"Host": host}) for host in hosts]
    assert [status(request) for request in asked] == [200, 200, 200, 403, 403]


def test_a_port_that_is_taken_is_named(local):
    port = local.worker("sink", "prometheus").url.rpartition(":")[2]
    errors = local.command("sink", "prometheus", "--metrics-port", port, code=1).stderr
    assert f"cannot listen on 127.0.0.1:{port}" in errors


@pytest.mark.slow
def test_a_broker_that_is_not_there_is_named(local):
    address = f"127.0.0.1:{free_port()}"
    assert (
        f"Kafka at {address}"
        in local.command("topics", "create", "--brokers", address, code=1).stderr
    )


def test_a_job_keeps_a_shipper_when_serve_stops(local):
    server = local.worker("serve")
    trainer = local.start(local.script(FLOWS))
    emit(trainer, "start")
    server.terminate()
    assert server.wait() == 0
    trainer.kill()
    eventually(lambda: not list(local.rings.glob("*.ring")))
    local.command("serve", "--drain")
    assert local.jobs()[0]["state"] == "dead"


@pytest.mark.slow
def test_an_idle_worker_is_not_ready_once_its_broker_is_gone(local, brokers):
    with broker(local.folder) as address:
        local.environment["TICKTRACE_BROKERS"] = address
        errors = local.command("topics", "create", "--replication-factor", "3", code=1).stderr
        assert "replication factor" in errors.lower()
        assert len(errors) < 400
        local.command("topics", "create")
        worker = local.worker("sink", "prometheus")
        eventually(lambda: status(f"{worker.url}/readyz") == 200)
    eventually(lambda: status(f"{worker.url}/readyz") == 503)
    assert status(f"{worker.url}/healthz") == 200
