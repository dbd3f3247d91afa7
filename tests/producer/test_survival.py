"""Whatever happens to the tracer or to the job, the job runs as it would have."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support.deployment import eventually
from tests.support.rings import ship_all
from ticktrace._shared import ring_folder
from ticktrace_shipper.cleanup import remove_leftovers


def shippers(deployment):
    """The ids of what the library has started for this test's ring folder: (shells, shippers)."""
    found = [], []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            environment, command = (
                (process / name).read_bytes() for name in ("environ", "cmdline")
            )
        except OSError:
            continue
        if (
            f"TICKTRACE_RING_DIR={deployment.rings}\0".encode() in environment
            and b"\0ship\0" in command
        ):
            found[not command.startswith(b"/bin/sh")].append(int(process.name))
    return found


@pytest.mark.slow
def test_a_killed_shipper_is_replaced_while_the_job_records_nothing(local):
    trainer = local.start(
        local.script("ticktrace.mark('m'); print(ticktrace.flush(60), flush=True); input()")
    )
    assert trainer.stdout.readline() == "True\n"
    (first,) = shippers(local)[1]
    os.kill(first, signal.SIGKILL)
    trainer.kill()
    eventually(lambda: not list(local.rings.glob("*.ring")))
    eventually(lambda: shippers(local) == ([], []))
    local.command("serve", "--drain")
    assert local.jobs()[0]["state"] == "dead"


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_shipper_killed_with_its_shell_is_replaced_by_the_job_on_the_same_log(local, writer):
    source = """
        import os, select, sys
        ticktrace.mark("m"); print(ticktrace.flush(60), flush=True)
        os.chdir("/")
        marks = 1
        while not select.select([sys.stdin], [], [], 0.005)[0]:
            ticktrace.mark("m"); marks += 1
        print(marks, flush=True); os._exit(0)
        """
    trainer = local.start(local.script(source), TICKTRACE_WRITER=writer, TICKTRACE_DIR="data")
    assert trainer.stdout.readline() == "True\n"
    (shell,), (first,) = shippers(local)
    os.killpg(os.getpgid(shell), signal.SIGKILL)
    eventually(lambda: shippers(local)[1] not in ([], [first]))
    marks = int(trainer.communicate()[0])
    eventually(lambda: shippers(local) == ([], []))
    local.command("serve", "--drain")
    assert local.count() == marks


def test_a_shipper_that_cannot_start_is_tried_ever_more_rarely_and_the_job_is_told(local):
    source = """
        import time
        from ticktrace import _stream
        from ticktrace._shared import ring_folder
        starts, now = [], time.monotonic()
        ring_folder.ensure_shipper = lambda *_: starts.append(now)
        ticktrace.mark("m")
        time.monotonic = lambda: now
        for _ in range(3600):
            now += 1
            _stream.process.check_shipper()
        print(len(starts))
        """
    done = local.run(local.script(source))
    assert 10 <= int(done.stdout) <= 15
    assert done.stderr.count("nothing ships this process's events; see") == 1


def test_the_shipper_holds_no_pipe_of_the_job_and_outlives_a_kill_of_its_group(local):
    source = """
        import os
        os.setsid()
        with ticktrace.span("open"):
            ticktrace.mark("m")
            os.killpg(0, 9)
        """
    local.run(local.script(source), code=-9)  # This returns only when the pipes are closed.
    eventually(lambda: not list(local.rings.glob("*.ring")))
    local.command("serve", "--drain")
    assert local.count() == 2


def test_forks_from_under_busy_threads_and_signal_handlers_lose_nothing(trainer):
    source = """
        import os, signal, sys, threading
        sys.setswitchinterval(1e-5)
        def work():
            for n in range(4000):
                with ticktrace.span(f"thread {n % 700}", n=[n]): pass
        threads = [threading.Thread(target=work) for _ in range(3)]
        calls = []
        signal.signal(signal.SIGCHLD, lambda *_: calls.append(ticktrace.mark("signal")))
        for thread in threads: thread.start()
        for child in range(30):
            with ticktrace.span("forking"):
                if not (pid := os.fork()):
                    for n in range(10): ticktrace.mark(f"child {n}")
                    os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        for thread in threads: thread.join()
        print(len(calls))
        """
    calls = int(trainer.run(trainer.script(source), TICKTRACE_RING_EVENTS="20000").stdout)
    (parent, events), *children = ship_all(trainer.rings)
    assert len(events) + parent.dropped == 12_030 + calls
    assert sum(event["name"] != "signal" for event in events) == 12_030
    expected = [f"child {n}" for n in range(10)]
    assert [[event["name"] for event in events] for _, events in children] == [expected] * 30


@pytest.mark.slow
def test_a_thousand_short_lived_workers_are_all_stored_and_leave_no_ring(local):
    source = """
        import os
        for worker in range(1000):
            if not (pid := os.fork()):
                with ticktrace.span("load", worker=worker): pass
                os._exit(0)
            os.waitpid(pid, 0)
        """
    local.command("run", "--", *local.script(source), TICKTRACE_RING_EVENTS="1000")
    query = "SELECT count(*) AS n, count(DISTINCT args) AS workers FROM events"
    assert local.query(query) == [{"n": 1000, "workers": 1000}]
    assert [path for path in local.rings.iterdir() if not path.name.startswith("shipper.")] == []


@pytest.mark.slow
def test_names_without_end_leave_the_jobs_objects_as_many_as_they_were(trainer):
    source = """
        import sys
        def record(first):
            for n in range(first, first + 40_000):
                with ticktrace.span(f"name {n}", category=f"category {n}"): pass
            return sys.getallocatedblocks()
        print(-record(0) + record(10**6))
        """
    assert int(trainer.run(trainer.script(source)).stdout) < 1000
    ((report, events),) = ship_all(trainer.rings)
    assert (len({event["name"] for event in events}), report.dropped) == (80_000, 0)


def test_arguments_and_names_that_raise_when_shown_are_recorded_as_such(trainer):
    source = """
        class Hostile:
            def __repr__(self): raise RuntimeError
            def __str__(self): return 7
        class Endless:
            def __repr__(self): return repr(self)
        class Nosy:
            def __getattr__(self, name): raise ZeroDivisionError
        class Tracing:
            def __repr__(self): ticktrace.mark("inside"); return "traced"
        with ticktrace.span(Hostile(), a=Hostile(), b=[Endless()], c=Nosy(), d=Tracing()): pass
        ticktrace.flow_start(Hostile())
        """
    assert "ticktrace: " not in trainer.run(trainer.script(source)).stderr.replace(
        "ticktrace: using", ""
    )
    ((_, events),) = ship_all(trainer.rings)
    unprintable = '"a":"<unprintable Hostile>","b":"<unprintable list>","c":"<unprintable Nosy>"'
    assert [(event["name"], event["args"]) for event in events] == [
        ("inside", ""),
        ("<Hostile>", f'{{{unprintable},"d":"traced"}}'),
        ("flow", '{"key":"<unprintable Hostile>"}'),
    ]


def test_a_kill_at_any_moment_leaves_no_hole_and_no_span_twice(trainer):
    source = """
        import os, random, signal
        for child in range(40):
            if not (pid := os.fork()):
                ticktrace.mark("first")
                signal.setitimer(signal.ITIMER_REAL, random.Random(child).uniform(0.0001, 0.002))
                for n in range(10**9):
                    with ticktrace.span("s", n=n): pass
            os.waitpid(pid, 0)
        """
    trainer.run(trainer.script(source), TICKTRACE_RING_EVENTS="100000")
    for report, (_, *spans) in ship_all(trainer.rings):
        assert report.state == "dead"
        assert [span["args"] for span in spans] == [
            f'{{"n":{n}}}' for n in range(len(spans))
        ] or report.dropped


def test_what_nobody_will_ship_is_removed_when_it_is_old(tmp_path, monkeypatch):
    monkeypatch.setattr(ring_folder, "_shared_memory", lambda: str(tmp_path))
    ours, unused, waiting = (Path(ring_folder.default_path("k:1", prefix, "")) for prefix in "abc")
    old = ["a" * 16 + ".lock", "a" * 16 + ".new", "b" * 16 + ".ring", "not-ours-16-long.lock"]
    for folder, names in ((ours, old), (unused, ["shipper.lock"]), (waiting, ["kept.ring"])):
        folder.mkdir()
        for path in [*(folder / name for name in names), folder]:
            path.touch()
            os.utime(path, (0, time.time() - 8 * 86_400))
    (recent := ours / f"{'c' * 16}.ring").touch()
    remove_leftovers(ours, tmp_path / "spool", [old[2], recent.name])
    assert sorted(tmp_path.rglob("*")) == sorted(
        [ours, recent, ours / old[3], waiting, waiting / "kept.ring"]
    )


def test_the_job_exits_while_its_broker_takes_connections_and_never_answers(local):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        local.run(local.script("ticktrace.mark('m')"), TICKTRACE_BROKERS=address)
        eventually(lambda: not list(local.rings.glob("*.ring")))
        local.command("serve", "--drain")
    assert local.count() == 1
    eventually(lambda: shippers(local) == ([], []))


def test_a_warning_that_cannot_be_written_leaves_the_jobs_exit_code(local):
    script = local.script("print('ran'); ticktrace.mark('m')")
    no_ring = {"TICKTRACE_RING_DIR": "/dev/null/rings"}
    assert "ticktrace: " in local.run(script, **no_ring).stderr
    for redirection in ("2>/dev/full", "2>&-"):
        shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
        assert local.run([*shell, *script], **no_ring).stdout == "ran\n"


def test_a_warning_goes_to_the_stream_that_the_job_has_put_in_place(local):
    source = """
        import sys
        sys.stderr = sys.stdout
        ticktrace.mark("m")
    """
    done = local.run(local.script(source), TICKTRACE_RING_DIR="/dev/null/rings")
    assert (done.stdout.startswith("ticktrace: "), done.stderr) == (True, "")
