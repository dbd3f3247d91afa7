import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.batches import plain
from tests.support.deployment import TICKTRACE, eventually, scrape, total
from tests.support.rings import open_streams, ship
from ticktrace._shared import layout
from ticktrace_cli.workers import wiring
from ticktrace_processors.convert import convert
from ticktrace_schemas import metrics, rows
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import shipper as shipper_module
from ticktrace_shipper.batching import to_batch

EXTERNAL = {"TICKTRACE_SHIPPER": "external"}
MARKS_ON_REQUEST = """
    import sys
    for line in sys.stdin:
        ticktrace.mark(line.strip())
        print(ticktrace.flush(60), flush=True)
    """


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def test_the_ring_and_the_records_number_things_alike():
    for group, names in (
        (rows.EventKind, "SPAN MARK COUNTER FLOW_START FLOW_END"),
        (rows.EventFlag, "RANGE"),
        (rows.StreamRole, "WORKER TRAINER"),
    ):
        assert all(getattr(layout, name) == getattr(group, name) for name in names.split())
    assert layout.SCOPES == {
        "job": 0,
        "rank": rows.EventFlag.RANK_SCOPE,
        "process": rows.EventFlag.STREAM_SCOPE,
    }


def test_a_standby_shipper_takes_over_from_a_killed_one(local):
    first = local.worker("ship")
    process = local.start(local.script(MARKS_ON_REQUEST), **EXTERNAL)
    assert ask(process, "one") == "True"
    second = local.worker("ship")
    assert total(scrape(second.url), "ticktrace_worker_records_total") == 0
    first.kill()
    assert ask(process, "two") == "True"
    local.command("serve", "--drain")
    assert [e["name"] for e in local.query("SELECT name FROM events ORDER BY index")] == [
        "one",
        "two",
    ]


def test_a_shipper_keeps_its_flags_and_leaves_the_parser_behind(local):
    rings = local.folder / "other rings"
    shipper = local.worker("ship", "--ring-dir", rings)
    process = local.start(local.script(MARKS_ON_REQUEST), TICKTRACE_RING_DIR=str(rings), **EXTERNAL)
    assert ask(process, "one") == "True"
    assert (rings / "shipper.lock").read_text() == f"{shipper.pid}\n"
    libraries = Path(f"/proc/{shipper.pid}/maps").read_text()
    assert [name for name in ("numpy", "pydantic", "cramjam") if name in libraries] == ["numpy"]


def test_a_new_ring_a_flush_a_filling_ring_and_a_death_do_not_wait_for_the_heartbeat(
    local, monkeypatch
):
    source = """
        import sys
        for line in sys.stdin:
            print(eval(line), flush=True)
        """

    def after_a_rest(process, expression):
        time.sleep(0.3)
        return ask(process, expression)

    monkeypatch.setattr(shipper_module, "HEARTBEAT_SECONDS", 3600)
    first, second = (
        local.start(local.script(source), TICKTRACE_RING_EVENTS="100", **EXTERNAL) for _ in "12"
    )
    shipper = wiring.shipper(local.settings)
    stop = threading.Event()
    thread = threading.Thread(target=shipper.run, args=(stop,))
    thread.start()
    try:
        for process in (first, second, second):
            assert after_a_rest(process, "ticktrace.mark('m') or ticktrace.flush(30)") == "True"
        counts = shipper.stats.counts
        after_a_rest(second, "[ticktrace.mark('m') for _ in range(25)]")
        eventually(lambda: counts[metrics.WORKER_EVENTS] == 28)
        after_a_rest(second, "[ticktrace.mark('m', text='x' * 25_000) for _ in range(4)]")
        eventually(lambda: counts[metrics.WORKER_EVENTS] == 32)
        time.sleep(0.3)
        second.kill()
        eventually(lambda: len(list(local.rings.glob("*.ring"))) == 1)
    finally:
        stop.set()
        thread.join()


def test_rings_that_share_a_batch_have_the_events_that_each_has_alone(local):
    source = """
        import os, sys, threading
        rank = int(os.environ["RANK"])
        def work():
            for number in range(5 * rank):
                ticktrace.counter(f"counter {rank}", number)
                with ticktrace.collective("sum", f"group {number % 2}", [rank, 9], size=rank): pass
                ticktrace.flow_start(number)
        with ticktrace.step(rank), ticktrace.span(f"open {rank}", first=1, text="x" * 100 * rank):
            thread = threading.Thread(target=work, name=f"thread {rank}")
            thread.start()
            thread.join()
            print(flush=True)
            sys.stdin.read()
        """
    for rank, writer in enumerate(["c", "python", "c", "python"]):
        variables = {"RANK": str(rank), "TICKTRACE_WRITER": writer, **EXTERNAL}
        process = local.start(local.script(source), **variables)
        process.stdout.readline()
        if rank >= 2:
            process.kill()
            process.wait()
    shipments = [stream.read() for stream in open_streams(local.rings)]
    alone = [event for each in shipments for event in plain(convert(to_batch([each])))]
    assert plain(convert(to_batch(shipments))) == alone
    assert {(event["rank"], event["name"]) for event in alone} >= {(0, "open 0"), (3, "counter 3")}


def test_an_idle_stream_sends_heartbeats(local):
    local.worker("ship")
    assert ask(local.start(local.script(MARKS_ON_REQUEST), **EXTERNAL), "one") == "True"
    with closing(local.settings.open_log()) as log:
        before = log.bounds(Topic.RAW)[0].stop
        assert eventually(lambda: log.bounds(Topic.RAW)[0].stop >= before + 2)


@pytest.mark.slow
def test_events_wait_in_the_spool_until_the_log_takes_them(on_kafka):
    on_kafka.run(on_kafka.script("ticktrace.mark('kept')"), **EXTERNAL)
    shipper = on_kafka.start([*TICKTRACE, "ship", "--drain"])
    eventually(lambda: "ticktrace topics create" in shipper.log.read_text())
    eventually(lambda: list(on_kafka.spool.glob("*.spool")))
    on_kafka.command("topics", "create", "--partitions", "1")
    assert shipper.wait() == 0
    on_kafka.command("serve", "--drain")
    assert on_kafka.query("SELECT name FROM events") == [{"name": "kept"}]


@pytest.mark.parametrize(
    ("at", "damage", "cause"),
    [
        (0, b"garbage!", "it is not a ring"),
        (8 * layout.VERSION, b"\x03", "ring format 3 needs a newer ticktrace"),
        (8 * layout.CAPACITY, b"\x01", "its size is not the one in its header"),
        (8 * layout.HEAD, b"\xff\xff\xff\x7f", "do not fit"),
        (layout.EVENTS_AT + 40, b"\xff\xff\xff\x7f", "its events have more text than it holds"),
    ],
)
def test_a_ring_that_cannot_be_read_is_named_and_kept_and_the_rest_ship(local, at, damage, cause):
    for _ in range(2):
        local.run(local.script("ticktrace.mark('m')"), **EXTERNAL)
    bad = next(local.rings.glob("*.ring"))
    with bad.open("r+b") as file:
        file.seek(at)
        file.write(damage)
    errors = local.command("serve", "--drain").stderr
    assert f"{bad}: cannot be shipped" in errors
    assert cause in errors
    assert (list(local.rings.glob("*.ring")), local.count()) == ([bad], 1)


def test_an_event_of_the_python_writer_waits_until_its_checksum_holds(local):
    source = "import sys\nfor n in 'abc': ticktrace.mark(n)\nprint(flush=True); sys.stdin.read()"
    local.start(local.script(source), TICKTRACE_WRITER="python", **EXTERNAL).stdout.readline()
    (stream,) = open_streams(local.rings)

    def flip():
        with stream.ring.path.open("r+b", buffering=0) as file:
            file.seek(layout.EVENTS_AT + layout.EVENT_SIZE)
            byte = file.read(1)[0]
            file.seek(-1, 1)
            file.write(bytes([byte ^ 1]))

    flip()
    assert [event["name"] for event in ship(stream)[1]] == ["a"]
    flip()
    assert [event["name"] for event in ship(stream)[1]] == ["b", "c"]
