import json
import stat
import threading
from contextlib import closing

import pytest

from devtools.broker import broker, free_port
from tests.support.deployment import TICKTRACE, eventually, scrape, total
from ticktrace._shared import ring_folder
from ticktrace_cli.workers import wiring
from ticktrace_shipper import shipper as shipper_module
from ticktrace_shipper import spool
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport.embedded import EmbeddedLog
from ticktrace_transport.stats import WorkerStopped

BURSTS = """
    import os, sys
    for line in sys.stdin:
        for _ in range(int(line)):
            ticktrace.mark("m", noise=os.urandom(50).hex())
        print(ticktrace.flush(0.1), flush=True)
    """
AWAY = "--brokers", "127.0.0.1:1"


@pytest.fixture
def external(local):
    local.environment |= {"TICKTRACE_SHIPPER": "external", "TICKTRACE_RING_EVENTS": "1000"}
    return local


def burst(trainer, events):
    print(events, file=trainer.stdin, flush=True)
    return trainer.stdout.readline() == "True\n"


def emptied(folder):
    return not any(RingFile(path).unshipped_share() for path in folder.glob("*.ring"))


def losses(deployment, job="train"):
    deployment.command("export", "--job", job, "-o", "trace.json")
    events = json.loads((deployment.folder / "trace.json").read_text())["traceEvents"]
    return [event["args"] for event in events if event["name"] == "events lost"]


@pytest.mark.slow
def test_with_no_broker_at_the_start_nothing_is_lost_and_flush_waits_for_the_log(external, brokers):
    port = free_port()
    external.environment["TICKTRACE_BROKERS"] = f"127.0.0.1:{port}"
    shipper, trainer = external.worker("ship"), external.start(external.script(BURSTS))
    for _ in range(8):
        assert not burst(trainer, 900)
        eventually(lambda: emptied(external.rings))
    assert total(scrape(shipper.url), "ticktrace_spool_bytes") > 0
    modes = {stat.S_IMODE(path.stat().st_mode) for path in external.spool.glob("*.spool")}
    assert (stat.S_IMODE(external.spool.stat().st_mode), modes) == (0o700, {0o600})
    shipper.kill()
    shipper = external.worker("ship")
    with broker(external.folder, port):
        external.command("topics", "create", "--partitions", "1")
        eventually(lambda: burst(trainer, 0))
        assert not spool.waiting(external.spool)[1:]
        external.command("serve", "--drain")
    assert external.query("SELECT count(*) AS n, max(index) AS last FROM events") == [
        {"n": 7200, "last": 7199}
    ]


@pytest.mark.parametrize(
    "flags", [("--spool-megabytes", "0.2"), ("--spool-dir", "/dev/null/spool")]
)
def test_beyond_the_cap_or_without_a_disk_the_loss_is_exact_in_metrics_and_trace(external, flags):
    server = external.worker("sink", "prometheus")
    shipper, trainer = (
        external.worker("ship", *AWAY, *flags),
        external.start(external.script(BURSTS)),
    )
    made = 0
    while not total(scrape(shipper.url), "ticktrace_spool_full"):
        made += 900 + burst(trainer, 900)
    made += 1500 + burst(trainer, 1500)
    assert sum(file.size for file in spool.waiting(external.spool)) <= 200_000
    assert "events wait in the rings until those fill" in shipper.log.read_text()
    dropped = total(scrape(shipper.url), "ticktrace_ship_dropped_events_total")
    shipper.kill()
    trainer.stdin.close()
    trainer.wait()
    external.command("serve", "--drain")
    assert (dropped >= 500, external.count() + dropped) == (True, made)
    assert losses(external) == [{"dropped": dropped, "missing": 0}]
    assert (
        eventually(lambda: total(scrape(server.url), "ticktrace_events_dropped_total")) == dropped
    )


def test_a_shipper_without_a_spool_ships_while_the_log_works(external):
    external.run(external.script("ticktrace.mark('m')"))
    external.command("serve", "--drain", "--spool-megabytes", "0")
    assert external.count() == 1


def test_a_damaged_spool_file_is_named_and_kept_and_its_events_are_counted_as_missing(external):
    shipper, trainer = external.worker("ship", *AWAY), external.start(external.script(BURSTS))
    burst(trainer, 0)
    for _ in range(2):
        burst(trainer, 200)
        eventually(lambda: emptied(external.rings))
    shipper.terminate()
    assert shipper.wait() == 1
    assert f"events wait in {external.spool}" in shipper.log.read_text()
    bad = max(spool.waiting(external.spool), key=lambda file: file.size).path
    bad.write_bytes(bad.read_bytes()[:-100])
    assert f"{bad}: cannot be shipped" in external.command("serve", "--drain").stderr
    assert list(external.spool.iterdir()) == [bad.with_suffix(".bad")]
    assert 0 < external.count() < 400
    assert losses(external) == [{"dropped": 0, "missing": 400 - external.count()}]
    assert external.jobs()[0]["missing"] == 400 - external.count()


def test_run_does_not_wait_for_a_broker_that_is_away(local):
    shipper = local.worker("ship", *AWAY)
    done = local.command("run", *AWAY, "--", *local.script("ticktrace.mark('m'); exit(3)"), code=3)
    assert f"refused; the shipper of {local.rings} (pid {shipper.pid}) keeps" in done.stderr


def test_the_next_job_starts_a_shipper_with_its_own_settings_which_sends_the_old_spool(local):
    script = local.script("ticktrace.mark('m')")
    local.command("run", *AWAY, "--", *script)
    eventually(lambda: not ring_folder.has_shipper(str(local.rings)))
    assert "not stored" not in local.command("run", "--", *script).stderr
    assert local.count() == 2


def test_a_drain_behind_a_shipper_that_cannot_reach_its_log_fails_and_names_it(external):
    external.run(external.script("ticktrace.mark('m')"))
    other = external.worker("ship", *AWAY)
    eventually(lambda: spool.waiting(external.spool))
    (shipper := wiring.shipper(external.settings)).stats.max_retry_seconds = 0.2
    with pytest.raises(WorkerStopped, match=f"pid {other.pid}. cannot reach its log: .*refused"):
        shipper.run(threading.Event(), drain=True)


@pytest.fixture
def small_memory(external, unshare):
    """Runs a shell script where the rings and the spool have file systems of 64 MiB and 200 KiB."""
    mounts = "mount -t tmpfs -o size=64m x rings && mount -t tmpfs -o size=200k x spool"
    for folder in (external.rings, external.spool.parent):
        folder.mkdir()
    return lambda script: external.run([*unshare, "--mount", "sh", "-ec", f"{mounts}; {script}"])


@pytest.mark.slow
def test_on_a_full_disk_ended_rings_give_their_memory_back_and_every_event_is_counted(
    external, small_memory
):
    source = "import os\nfor _ in range(3000): ticktrace.mark('m', x=os.urandom(20).hex())"
    job = external.script(source)
    (external.folder / "outage.py").write_text(f"""if True:
        import os, subprocess, time
        shipper = subprocess.Popen({[*TICKTRACE, "ship", *AWAY]})
        for _ in range(12):
            subprocess.run({job}, check=True)
            while os.statvfs("rings").f_bavail * 4096 < 43e6:
                time.sleep(0.05)
        assert shipper.poll() is None
        shipper.kill()
        """)
    external.environment["TICKTRACE_RING_EVENTS"] = "50000"
    done = small_memory(f"{TICKTRACE[0]} outage.py; {' '.join(TICKTRACE)} serve --drain")
    assert "its disk is nearly full" in done.stderr
    (job,) = external.jobs()
    assert job["dropped"] > 0 < external.count() == 36_000 - job["dropped"]
    assert sum(loss["dropped"] for loss in losses(external)) == job["dropped"]


def test_rings_that_nobody_ships_leave_a_third_of_the_memory_and_the_job_runs_on(
    external, small_memory
):
    external.environment["TICKTRACE_RING_EVENTS"] = "100000"
    job = " ".join(external.script("ticktrace.mark('m'); print('trained')"))
    done = small_memory(
        f"for n in $(seq 25); do {job}; done; stat -f -c %a rings;"
        f" cat /dev/zero > rings/loader || {job}"
    )
    *trained, free_pages, last = done.stdout.split()
    assert (trained, last) == (["trained"] * 25, "trained")
    assert int(free_pages) * 4096 >= (64 << 20) // 3
    assert 1 < done.stderr.count("tracing is off in this process") < 10


def test_events_that_retention_took_unread_are_missing_even_if_no_later_one_comes(external):
    trainer = external.start(external.script(BURSTS))
    burst(trainer, 5)
    external.command("ship", "--drain")
    with closing(external.settings.open_log()) as log:
        log.query("DELETE FROM records")
    assert "expired before they were read" in external.command("serve", "--drain").stderr
    assert losses(external) == [{"dropped": 0, "missing": 5}]


def test_a_spool_file_that_claims_to_be_empty_is_damaged(tmp_path):
    with pytest.raises(ValueError, match="cut short"):
        spool.read(spool.write(tmp_path, [], 1 << 20, None).path)


def test_the_spool_reads_whatever_it_writes(tmp_path):
    values = [bytes(900_000)] * 320
    assert spool.read(spool.write(tmp_path, values, 1 << 30, None).path) == values


@pytest.mark.slow
def test_ring_folders_that_share_a_spool_folder_keep_their_events_apart(external):
    external.run(external.script("ticktrace.mark('m')"))
    shipper = external.worker("ship", *AWAY)
    eventually(lambda: spool.waiting(external.spool))
    shipper.kill()
    external.command("serve", "--drain", "--ring-dir", "other", "--dir", "elsewhere")
    external.command("serve", "--drain")
    assert external.count() == 1


def test_dropping_a_rings_events_leaves_nothing_that_a_full_memory_could_not_read(
    external, small_memory
):
    job = external.script("for _ in range(900): ticktrace.mark('m')")
    reader = """
        import pathlib, subprocess
        from ticktrace_shipper import anchors, ring_file, stream
        ring = ring_file.RingFile(*pathlib.Path("rings").glob("*.ring"))
        ring.header[ticktrace._shared.layout.TAIL] = 500
        ring.drop_events()
        subprocess.run("cat /dev/zero > rings/loader", shell=True)
        shipment = stream.RingStream(ring, anchors.TickCounter(ring.header[2])).read()
        print(shipment.report["events"], shipment.report["dropped"])
        """
    commands = " ".join([*job, ";", *external.script(reader, "reader.py")])
    assert small_memory(commands).stdout == "500 400\n"


def test_a_shipper_that_is_stopped_while_the_log_is_slow_says_where_events_wait(
    external, monkeypatch
):
    monkeypatch.setattr(shipper_module, "_STOPPING_SECONDS", 0.1)
    external.run(external.script("ticktrace.mark('m')"))
    stop, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(EmbeddedLog, "append", lambda *_: answer.wait())
    stop.set()
    with pytest.raises(WorkerStopped, match=f"events wait in {external.spool}"):
        wiring.shipper(external.settings).run(stop)
    answer.set()
