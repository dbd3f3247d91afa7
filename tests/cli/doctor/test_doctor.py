import signal

import kafka
import pytest
from kafka.admin import ConfigResource

from devtools.broker import free_port
from tests.support.deployment import eventually

HOPS = [
    "log",
    "ring",
    "shipper",
    "convert",
    "pair",
    "summarize",
    "trace sink",
    "step sink",
    "store",
    "metrics",
]


def stops(deployment, hop, *flags, seconds=8, **variables):
    """The cause and the fix, once it is checked that every hop before this one is passed."""
    done = deployment.command("doctor", "--timeout", seconds, *flags, code=1, **variables)
    *passed, failed, fix = done.stdout.splitlines()
    assert [line[:18].rstrip() for line in passed] == [
        f"ok      {h}" for h in HOPS[: HOPS.index(hop)]
    ]
    assert failed.startswith(f"FAILED  {hop} "), done.stdout
    return f"{failed}\n{fix}"


def test_on_a_fresh_machine_the_probe_goes_the_whole_way_and_is_not_listed_as_a_job(local):
    assert local.command("doctor").stdout.count("ok  ") == 9
    assert (local.jobs(), len(local.jobs("--all"))) == ([], 1)


def test_each_fault_of_the_host_is_named_with_its_fix(local):
    assert "Connection refused" in stops(local, "log", "--brokers", f"127.0.0.1:{free_port()}")
    assert "writable local disk" in stops(local, "log", "--dir", "/dev/null/data")
    assert "set TICKTRACE_RING_DIR" in stops(local, "ring", "--ring-dir", "/dev/null/rings")
    assert "unset TICKTRACE_DISABLE" in stops(local, "ring", TICKTRACE_DISABLE="1")
    assert "run `ticktrace ship" in stops(
        local, "shipper", seconds=0.2, TICKTRACE_SHIPPER="external"
    )
    assert "Not a directory" in stops(local, "trace sink", "--store", "/dev/null/s", seconds=30)


@pytest.mark.slow
def test_a_stopped_worker_that_holds_its_lock_is_named(local):
    shipper, pair = local.worker("ship"), local.worker("process", "pair")
    shipper.send_signal(signal.SIGSTOP)
    assert "stopped or hung, kill it" in stops(local, "shipper", seconds=0.2)
    shipper.send_signal(signal.SIGCONT)
    pair.send_signal(signal.SIGSTOP)
    assert "a stopped or hung `process pair`" in stops(local, "pair")


@pytest.mark.slow
def test_on_kafka_the_probe_gets_one_hop_further_with_each_fix(on_kafka, brokers):
    assert "ticktrace topics create" in stops(on_kafka, "log")
    on_kafka.command("topics", "create", "--partitions", "2")
    on_kafka.worker("ship")
    for hop, command in (
        ("convert", "process convert"),
        ("pair", "process pair"),
        ("summarize", "process summarize"),
        ("trace sink", "sink traces"),
    ):
        assert f"start `ticktrace {command}`" in stops(on_kafka, hop, seconds=15)
        on_kafka.worker(*command.split())
    assert "set TICKTRACE_STORE" in stops(on_kafka, "store", "--store", "other", seconds=30)
    nobody = f"http://127.0.0.1:{free_port()}/metrics"
    assert "sink prometheus" in stops(on_kafka, "metrics", "--metrics-url", nobody, seconds=30)
    on_kafka.command(
        "doctor", "--metrics-url", on_kafka.worker("sink", "prometheus").url + "/metrics"
    )

    setting = {"message.timestamp.type": "CreateTime"}
    with kafka.KafkaAdminClient(bootstrap_servers=brokers) as admin:
        admin.alter_configs(
            [ConfigResource("TOPIC", f"{on_kafka.settings.prefix}.halves", setting)]
        )
    assert eventually(lambda: "set it to LogAppendTime" in stops(on_kafka, "log"))


def test_a_shipper_that_sends_to_another_log_is_named(local):
    other = local.worker("ship", "--topic-prefix", "other")
    assert f"(pid {other.pid}) has sent the probe to another log" in stops(
        local, "shipper", seconds=30
    )
