"""What only Kafka can do to a worker."""

import os
import threading
from contextlib import closing

import kafka
import pytest
from kafka.admin import ConfigResource
from kafka.future import Future

from tests.support.batches import event, plain, raw
from tests.support.deployment import eventually, scrape, total
from tests.transport.test_worker import contents, publish
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import WorkerGroup
from ticktrace_schemas import metrics, rows
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.packing import unpack
from ticktrace_schemas.topics import Topic
from ticktrace_transport import expansion, watchdog
from ticktrace_transport.kafka_log import clients
from ticktrace_transport.kafka_log.consumer import KafkaLogConsumer


@pytest.fixture
def log(on_kafka):
    with closing(on_kafka.settings.open_log()) as log:
        log.create_topics(1, None)
        yield log


def configure(deployment, topic, settings):
    resource = ConfigResource("TOPIC", f"{deployment.settings.prefix}.{topic}", settings)
    with kafka.KafkaAdminClient(bootstrap_servers=deployment.settings.brokers) as admin:
        admin.alter_configs([resource])
        eventually(
            lambda: all(
                value in str(admin.describe_configs([resource])) for value in settings.values()
            )
        )


def noisy(size):
    return event(args=f'{{"noise":"{os.urandom(size // 2).hex()}"}}')


def test_a_batch_over_the_brokers_limit_is_split_and_keeps_its_order(on_kafka, log):
    configure(on_kafka, Topic.RAW, {"max.message.bytes": "20000"})
    batches = raw(*(noisy(1000) for _ in range(500))), raw(event("last"), first=500)
    publish(log, *batches)
    found = plain(unpack(contents(log, Topic.RAW), rows.RAW_EVENT))
    assert list({row["index"]: row for row in found}.values()) == plain(batches[0]) + plain(
        batches[1]
    )
    with pytest.raises(RetryLater, match=r"cannot be split; raise its max\.message\.bytes"):
        publish(log, raw(noisy(100_000)))


@pytest.mark.parametrize("compression", ["lz4", "snappy", "gzip", "uncompressed"])
def test_a_topic_that_recompresses_is_read(on_kafka, log, compression):
    configure(on_kafka, Topic.RAW, {"compression.type": compression})
    batch = raw(*(noisy(1000) for _ in range(200)))  # It takes several blocks.
    publish(log, batch)
    wiring.convert(on_kafka.settings).run(threading.Event(), drain=True)
    found = [e["args"] for b in contents(log, Topic.TIMELINE) for e in plain(b)]
    assert (found, log.misconfigurations()) == ([e["args"] for e in plain(batch)], [])


@pytest.mark.slow
def test_a_whole_batch_that_was_set_aside_for_its_codec_can_be_replayed(on_kafka, log, monkeypatch):
    configure(on_kafka, Topic.RAW, {"compression.type": "lz4"})
    publish(log, raw(event("first")), raw(event("second"), first=1))
    with monkeypatch.context() as older_worker:
        older_worker.delitem(expansion._CODECS, "lz4")
        wiring.convert(on_kafka.settings).run(threading.Event(), drain=True)
    assert contents(log, Topic.TIMELINE) == []
    assert "still unreadable: 0" in on_kafka.command("dead-letters", "replay").stdout
    on_kafka.command("serve", "--drain")
    assert on_kafka.count() == 2


@pytest.mark.parametrize(
    "setting", [{"message.timestamp.type": "CreateTime"}, {"cleanup.policy": "compact"}]
)
def test_topics_create_and_the_workers_name_a_wrong_setting(on_kafka, log, setting):
    on_kafka.command("topics", "create")
    configure(on_kafka, Topic.HALVES, setting)
    ((key, value),) = setting.items()
    told = f"halves has {key}={value}; set it to"
    assert told in on_kafka.command("topics", "create", code=1).stderr
    worker = on_kafka.worker("process", "pair")
    eventually(lambda: total(scrape(worker.url), "ticktrace_worker_wrong_topic_settings") == 1)
    assert told in worker.log.read_text()


def go_deaf(client):
    client.pause(*client.assignment())


def leave_unawares(client):
    client.unsubscribe()


def hang(client):
    async def for_ever():
        await Future()

    client._net.run(for_ever)


def break_inside(client):
    raise AssertionError("a fault of the client's own")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [go_deaf, leave_unawares, hang, break_inside])
def test_a_consumer_that_stops_making_progress_is_replaced(on_kafka, log, monkeypatch, fault):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.3)
    monkeypatch.setattr(clients, "HUNG_SECONDS", 3)
    fetch, faults = KafkaLogConsumer._fetch, [fault]

    def faulty(consumer, timeout):
        if faults and consumer._in_group:
            faults.pop()(consumer._client)
        return fetch(consumer, timeout)

    monkeypatch.setattr(KafkaLogConsumer, "_fetch", faulty)
    publish(log, raw(event()))
    (crew := WorkerGroup([wiring.convert(on_kafka.settings)])).start()
    try:
        eventually(lambda: log.bounds(Topic.TIMELINE)[0])
    finally:
        crew.finish()
    assert crew.workers[0].stats.counts[metrics.RESTARTS] >= 1
