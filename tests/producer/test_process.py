import signal
import stat
import sys

import pytest

from tests.support.deployment import eventually
from tests.support.rings import open_streams, ship, ship_all
from ticktrace._shared import ring_folder
from ticktrace_schemas.rows import EventFlag


def test_import_loads_no_other_package_and_tracing_starts_no_thread_or_socket(local):
    done = local.run(
        [
            *(sys.executable, "-c"),
            "import os, sys; before = set(sys.modules); import ticktrace; ticktrace.mark('m');"
            "new = {name.split('.')[0] for name in set(sys.modules) - before};"
            "print(new - set(sys.stdlib_module_names), 'socket' in new,"
            " len(os.listdir('/proc/self/task')))",
        ],
        TICKTRACE_SHIPPER="external",
    )
    assert done.stdout.strip() == "{'ticktrace'} False 1"


def test_the_pure_python_writer_says_so_once(trainer):
    done = trainer.run(trainer.script("ticktrace.mark('a'); ticktrace.mark('b')"))
    assert done.stderr.count("pure-Python") == (trainer.environment["TICKTRACE_WRITER"] == "python")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_is_a_stream_of_its_own_with_the_identity_of_its_parent(trainer, method):
    source = f"""
        import multiprocessing
        def load():
            with ticktrace.span("load"): pass
        if __name__ == "__main__":
            ticktrace.init(job="named", rank=3)
            with ticktrace.step():
                child = multiprocessing.get_context("{method}").Process(target=load)
                child.start(); child.join()
        """
    trainer.run(trainer.script(source))
    assert [
        (r.job, r.rank, r.role, r.state, [(e["name"], e["step"], e["index"]) for e in events])
        for r, events in ship_all(trainer.rings)
    ] == [
        ("named", 3, "trainer", "finished", [("step", 0, 0)]),
        ("named", 3, "worker", "finished", [("load", -1, 0)]),
    ]


def test_a_span_that_a_forked_child_inherits_belongs_to_the_parent(trainer):
    source = """
        import os
        with ticktrace.step(), ticktrace.span("both"):
            child = os.fork()
            ticktrace.mark("parent" if child else "child")
        ticktrace.mark("after")
        if child: os.wait()
        """
    trainer.run(trainer.script(source))
    parent, child = ([e["name"] for e in events] for _, events in ship_all(trainer.rings))
    assert (parent, child) == (["parent", "both", "step", "after"], ["child", "after"])


def test_a_killed_parent_is_dead_though_its_forked_child_lives(trainer):
    source = """
        import os, sys
        ticktrace.mark("m")
        if not os.fork(): sys.stdin.read(); os._exit(0)
        print(flush=True); sys.stdin.read()
        """
    process = trainer.start(trainer.script(source))
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    (stream,) = open_streams(trainer.rings)
    assert ship(stream)[0].state == "running"
    process.kill()
    process.wait()
    assert ship(stream)[0].state == "dead"
    assert list(trainer.rings.iterdir()) == []


def test_an_uncaught_exception_is_told_apart_from_a_clean_exit(trainer):
    trainer.run(trainer.script("ticktrace.mark('m'); raise KeyError"), code=1)
    assert [report.state for report, _ in ship_all(trainer.rings)] == ["failed"]


def test_open_spans_are_visible_and_become_unfinished_after_a_kill(trainer):
    source = """
        import sys
        with ticktrace.step(7), ticktrace.collective("all_reduce", ranks=range(500)):
            with ticktrace.span("done"): pass
            print(flush=True); sys.stdin.read()
        """
    process = trainer.start(trainer.script(source))
    process.stdout.readline()
    (stream,) = open_streams(trainer.rings)
    report, _ = ship(stream)
    assert (report.events, report.step) == (1, 7)
    assert [(span.name, span.args) for span in report.open_spans] == [
        ("step", ""),
        ("all_reduce", '{"group":"world","seq":0}'),
    ]
    process.kill()
    process.wait()
    first_reading = ship(stream, acknowledge=False)
    ((last, events),) = ship_all(trainer.rings)  # as after a shipper that died too
    assert (last, events) == first_reading
    assert (last.state, last.events) == ("dead", 3)
    assert [span for span in last.open_spans if span.name != "process end"] == []
    assert [(e["name"], e["index"], e["flags"], e["start_ns"]) for e in events[:2]] == [
        (span.name, index, EventFlag.UNFINISHED, span.start_ns)
        for index, span in enumerate(report.open_spans, 1)
    ]


def test_the_default_ring_holds_a_burst_and_counts_what_is_beyond_it(trainer):
    trainer.run(
        trainer.script("for n in range(110_000):\n with ticktrace.span('s', tokens=n): pass")
    )
    (stream,) = open_streams(trainer.rings)
    report = stream.read().report
    assert report["events"] >= 100_000
    assert report["events"] + report["dropped"] == 110_000


def test_events_and_their_text_wrap_around_a_small_ring(trainer):
    source = """
        import sys
        for line in sys.stdin:
            for n in range(int(line), int(line) + 13):
                ticktrace.mark("m", text=f"{n:09999}")
            print(flush=True)
        """
    process = trainer.start(trainer.script(source), TICKTRACE_RING_EVENTS="16")
    for first in range(0, 130, 13):
        print(first, file=process.stdin, flush=True)
        process.stdout.readline()
        report, events = ship(*open_streams(trainer.rings))
        assert report.dropped == 0
        assert [(e["index"], e["args"]) for e in events] == [
            (n, f'{{"text":"{n:09999}"}}') for n in range(first, first + 13)
        ]


def test_a_signal_handler_that_traces_is_recorded_or_counted(trainer):
    source = """
        import signal
        calls = []
        signal.signal(signal.SIGALRM, lambda *_: calls.append(ticktrace.mark("signal")))
        signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0005)
        for n in range(5000):
            with ticktrace.span("s", n=[n]): pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(len(calls))
        """
    calls = int(trainer.run(trainer.script(source)).stdout)
    ((report, events),) = ship_all(trainer.rings)
    assert [e["args"] for e in events if e["name"] == "s"] == [
        f'{{"n":[{n}]}}' for n in range(5000)
    ]
    assert len(events) + report.dropped == 5000 + calls


def test_init_after_events_begins_a_new_stream_only_if_it_changes_something(trainer):
    source = """
        ticktrace.mark("before")
        ticktrace.init(job="other"); ticktrace.mark("after")
        ticktrace.init(job="other"); ticktrace.init(); ticktrace.mark("same")
        """
    trainer.run(trainer.script(source))
    assert [(r.job, r.state, [e["name"] for e in es]) for r, es in ship_all(trainer.rings)] == [
        ("train", "finished", ["before"]),
        ("other", "finished", ["after", "same"]),
    ]


def test_rings_are_private(trainer):
    trainer.run(trainer.script("ticktrace.mark('m')"))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in trainer.rings.iterdir()}
    assert (stat.S_IMODE(trainer.rings.stat().st_mode), modes) == (0o700, {0o600})


def test_each_log_has_its_own_default_ring_folder():
    logs = [("", "t", "/a"), ("", "t", "/b"), ("k:1", "t", "/a"), ("k:1", "u", "/a")]
    assert len({ring_folder.default_path(*log) for log in logs}) == len(logs)
    assert ring_folder.default_path("k:1", "t", "/a") == ring_folder.default_path("k:1", "t", "/b")


def test_flush_is_false_while_nobody_ships(trainer):
    done = trainer.run(trainer.script("ticktrace.mark('m'); print(ticktrace.flush(timeout=0.05))"))
    assert done.stdout == "False\n"


def test_the_library_starts_a_shipper_that_is_no_child_and_leaves_when_idle(local):
    source = """
        import os
        ticktrace.mark("flushed")
        print(ticktrace.flush(60))
        try: os.waitpid(-1, os.WNOHANG)
        except ChildProcessError: print("no child", flush=True)
        ticktrace.mark("at exit")
        os._exit(0)
        """
    assert local.run(local.script(source)).stdout == "True\nno child\n"
    eventually(lambda: not ring_folder.has_shipper(str(local.rings)))
    local.command("serve", "--drain")
    assert local.export("train").names("i") == ["at exit", "flushed"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_multiprocessing_child_that_raises_has_failed(trainer, method):
    source = f"""
        import multiprocessing
        def train():
            with ticktrace.step(): raise KeyError
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=train)
            child.start(); child.join(); raise SystemExit(child.exitcode)
        """
    trainer.run(trainer.script(source), code=1)
    assert [report.state for report, _ in ship_all(trainer.rings)] == ["failed"]


def test_init_on_one_thread_does_not_disturb_events_on_another(trainer):
    source = """
        import sys, threading
        sys.setswitchinterval(1e-6)
        renaming = threading.Thread(target=lambda: [ticktrace.init(job=str(n)) for n in range(20)])
        renaming.start()
        while renaming.is_alive():
            with ticktrace.step(), ticktrace.span("s"): ticktrace.mark("m")
        """
    trainer.run(trainer.script(source), TICKTRACE_RING_EVENTS="1000")
    shipped = ship_all(trainer.rings)
    assert {report.job for report, _ in shipped} >= set(map(str, range(20)))
    assert {e["name"] for _, events in shipped for e in events} <= {"step", "s", "m"}


def test_a_program_that_closes_our_descriptor_keeps_its_own_files_and_is_told(trainer):
    source = """
        import os, sys
        ticktrace.mark("m")
        os.closerange(3, 256)
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(9)]
        if not os.fork():
            print(all(map(os.fstat, files)), flush=True); os._exit(0)
        sys.stdin.readline()
        """
    process = trainer.start(trainer.script(source))
    assert process.stdout.readline() == "True\n"
    ship_all(trainer.rings)
    print(file=process.stdin, flush=True)
    assert process.wait() == 0
    assert "events were lost" in process.log.read_text()


def test_a_free_threaded_python_never_loads_the_extension(local):
    source = "import sys; sys.abiflags = 't'; import ticktrace"
    source += "; print('ticktrace._native' in sys.modules)"
    assert local.run([sys.executable, "-c", source]).stdout == "False\n"
