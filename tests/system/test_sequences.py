"""Orders of crashes and repeats that break simpler designs. The store is read with DuckDB."""

import random
import struct
import threading
import uuid
from contextlib import closing

import pytest

from tests.importers.test_import_run import trace
from tests.support.batches import event, raw
from tests.support.deployment import eventually, scrape, total
from tests.support.rings import open_streams, ship
from tests.support.stores import events, stored
from tests.transport.test_worker import publish
from ticktrace._shared import layout
from ticktrace_cli.workers import wiring
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import shipper
from ticktrace_shipper.lock import ShipperLock
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_transport.log import Checkpoint

EXTERNAL = {"TICKTRACE_SHIPPER": "external"}


@pytest.fixture
def log(either):
    with closing(either.settings.open_log()) as log:
        log.create_topics(1, None)
        yield log


def marks(first, last):
    return raw(*(event(start=n, kind="mark") for n in range(first, last)), first=first)


def drain(deployment, *makers):
    for make in makers or (wiring.convert, wiring.pair, wiring.trace_sink):
        make(deployment.settings).run(threading.Event(), drain=True)


def forget_commit(log, group, topic):
    """As if the worker had died between its output and its commit."""
    with closing(log.join(group, topic)) as consumer:
        eventually(lambda: consumer.poll(0.1).assigned)
        consumer.commit({0: Checkpoint(0, 0)})


def indexes(deployment):
    return [row["index"] for row in deployment.query("SELECT index FROM events ORDER BY index")]


def test_a_shipper_that_dies_before_it_frees_the_ring_sends_a_longer_batch(either, log):
    publish(log, marks(0, 50))
    drain(either)
    publish(log, marks(0, 80))
    drain(either)
    assert indexes(either) == list(range(80))


def test_convert_replays_at_new_offsets_and_with_new_boundaries(either, log):
    publish(log, marks(0, 50))
    drain(either)
    forget_commit(log, "convert", Topic.RAW)
    publish(log, marks(50, 80))
    drain(either)
    assert (len(log.bounds(Topic.TIMELINE)[0]) >= 2, indexes(either)) == (True, list(range(80)))


def test_a_sink_dies_after_its_file_and_its_successor_reads_further(either, log):
    publish(log, marks(0, 100))
    drain(either)
    forget_commit(log, "traces", Topic.TIMELINE)
    publish(log, marks(100, 130))
    drain(either)
    assert indexes(either) == list(range(130))


def test_an_end_that_comes_again_and_finds_another_start_keeps_its_first_verdict(either, log):
    end = raw(event("f", 9, kind="flow_end", key="k", payload=0))
    publish(log, raw(event("f", 1, kind="flow_start", key="k"), stream=2), end)
    drain(either)
    publish(log, raw(event("f", 5, kind="flow_start", key="k"), stream=2, first=1), end)
    drain(either)
    assert either.query("SELECT start_ns FROM events WHERE kind = 'flow'") == [{"start_ns": 1}]


def test_an_end_that_waits_for_convert_for_longer_than_the_window_still_pairs(either, log):
    pair = either.worker("process", "pair", "--grace-seconds", "0", "--window-seconds", "0.5")
    publish(log, raw(event("f", 1, kind="flow_start", key="k")))
    drain(either, wiring.convert)
    eventually(lambda: total(scrape(pair.url), "ticktrace_pair_held_halves"))
    ticks = len(log.bounds(Topic.HALVES)[0])
    publish(log, raw(event("f", 9, kind="flow_end", key="k", payload=0), first=1))
    eventually(lambda: len(log.bounds(Topic.HALVES)[0]) > ticks + 2)
    drain(either, wiring.convert)
    eventually(lambda: len(log.bounds(Topic.TIMELINE)[0]) == 3)
    drain(either, wiring.trace_sink)
    assert either.count("kind = 'flow'") == 1


@pytest.mark.slow
def test_any_schedule_of_resends_late_letters_crashes_and_zombies_stores_each_event_once():
    for seed in range(60):
        chance, location = random.Random(seed), f"memory://{uuid.uuid4().hex}"
        ranges = [(max(n - chance.randrange(6), 0), n + 3) for n in range(0, 30, 3)]
        chance.shuffle(ranges)
        waiting = [[events(*bounds)] for bounds in ranges]

        class Unlucky(StoreFiles):
            def create(self, path, data, chance=chance, waiting=waiting):
                while waiting and chance.random() < 0.3:  # It is stopped, and others go on.
                    work(waiting.pop())
                created = chance.random() < 0.9 and super().create(path, data)
                if (not created and not self.exists(path)) or chance.random() < 0.1:
                    raise SystemExit
                return created

        def work(batches, waiting=waiting, location=location):
            try:
                FileChain(Unlucky(location), "job", 0).commit(batches, 0)
            except SystemExit:
                waiting.insert(0, batches)

        while waiting:
            work(waiting.pop())
        assert stored(FileChain(StoreFiles(location), "job", 0)) == list(range(30)), seed


def test_a_second_import_adds_nothing_and_a_file_that_has_grown_is_a_new_stream(local):
    for names in ("a", "a", "ab"):
        (local.folder / "t.json").write_text(trace(*names))
        local.command("import", "--job", "j", "t.json")
    query = "SELECT count(*) AS n FROM events WHERE kind = 'span' GROUP BY stream ORDER BY n"
    assert local.query(query) == [{"n": 1}, {"n": 2}]


def test_a_kill_between_publishing_a_span_and_clearing_its_slot_gives_one_row(trainer):
    trainer.run(trainer.script("with ticktrace.span('s'): pass"))
    with next(trainer.rings.glob("*.ring")).open("r+b") as file:
        file.seek(layout.SLOTS_AT)
        file.write(struct.pack("Q", 1))  # The serial is all that clearing changes.
    report, shipped = ship(*open_streams(trainer.rings))
    assert ([(e["name"], e["flags"]) for e in shipped], report.events) == ([("s", 0)], 1)


def test_the_open_spans_of_a_lost_host_are_drawn_and_never_become_events(local):
    script = local.script(
        "with ticktrace.span('stuck'): ticktrace.mark('m'); print(flush=True); input()"
    )
    local.start(script, **EXTERNAL).stdout.readline()
    local.command("serve", "--drain")
    local.rings.rename(local.folder / "lost")
    local.command("serve", "--drain")
    assert (local.export("train").names(), local.count()) == (["stuck"], 1)
    assert local.jobs()[0]["state"] == "running"


def test_a_ring_that_appears_as_the_shipper_leaves_is_shipped(local, monkeypatch):
    monkeypatch.setattr(shipper, "_IDLE_SECONDS", 0)
    close, jobs = ShipperLock.close, [local.script("ticktrace.mark('m')")]

    def after_a_job_has_seen_the_lock(election):
        if jobs:
            local.run(jobs.pop())
        close(election)

    monkeypatch.setattr(ShipperLock, "close", after_a_job_has_seen_the_lock)
    wiring.shipper(local.settings, exit_when_idle=True).run(threading.Event())
    drain(local)
    assert local.count() == 1


@pytest.mark.slow
def test_a_trainer_in_another_pid_namespace_is_alive_until_it_ends(local, unshare):
    script = local.script("ticktrace.mark('m'); print(flush=True); input()")
    process = local.start([*unshare, "--pid", "--kill-child", *script], **EXTERNAL)
    process.stdout.readline()
    (stream,) = open_streams(local.rings)
    report, _ = ship(stream)
    assert (report.pid, report.state) == (1, "running")
    process.kill()
    eventually(lambda: not stream.ring.is_writer_alive())
    assert ship(stream)[0].state == "dead"
