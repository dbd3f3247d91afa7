"""A trainer's stack and its end reach the shipper, and watching them changes nothing in the job."""

import json
import signal
import time

import pytest

from tests.support.deployment import TICKTRACE, eventually
from tests.support.rings import open_streams, ship, ship_all

BEGIN = """
import ctypes, faulthandler, os, re, signal, sys, threading, time
with ticktrace.step(): pass
def work():
    {}
with ticktrace.step(), ticktrace.span("forward"):
    work()
"""


@pytest.fixture
def native(local):
    local.environment["TICKTRACE_SHIPPER"] = "external"
    return local


def observations(report):
    return {s.name: json.loads(s.args) for s in report.open_spans if s.category == "ticktrace"}


def ending(deployment, fault, code, **variables):
    """The state of a process that has ended so, and its `process end`."""
    deployment.run(deployment.script(BEGIN.format(fault)), code, **variables)
    ((report, _),) = ship_all(deployment.rings)
    return report.state, observations(report).get("process end", {})


def functions(stack):
    return [frame.split()[0] for frame in stack]


def test_an_exception_has_its_type_its_message_and_its_frames(trainer):
    state, end = ending(trainer, "{}['shard']", 1)
    exception = end["exception"]
    assert (state, exception["type"], exception["message"]) == ("failed", "KeyError", "'shard'")
    assert functions(exception["stack"]) == ["work", "<module>"]


def test_a_message_is_cut_and_cleared_of_credentials_or_else_left_out(native):
    fault = "raise OSError('api_key=abc123 ' + 'x ' * 10**6)"
    message = ending(native, fault, 1)[1]["exception"]["message"]
    assert (message[:22], len(message) < 700) == ("api_key=<redacted> x x", True)
    for path in native.rings.iterdir():
        path.unlink()
    _, end = ending(native, fault, 1, TICKTRACE_EXCEPTION_MESSAGES="0")
    assert (end["exception"]["type"], end["exception"]["message"]) == ("OSError", "")


def test_an_exception_that_cannot_be_printed_still_has_its_type(native):
    fault = "raise type('Odd', (Exception,), {'__str__': lambda self: 1 / 0})()"
    assert ending(native, fault, 1)[1]["exception"]["type"] == "Odd"


@pytest.mark.parametrize(
    ("fault", "code", "state"),
    [
        ("sys.exit(3)", 3, "failed"),
        ("sys.exit('no data')", 1, "failed"),
        ("sys.exit()", 0, "finished"),
        ("os._exit(4)", 4, "dead"),
    ],
)
def test_an_exit_has_its_code_and_its_place(trainer, fault, code, state):
    found, end = ending(trainer, fault, code)
    assert (found, end["exit_code"], functions(end["stack"])[0]) == (state, code, "work")
    assert "signal" not in end


def test_an_exit_that_bypasses_sys_exit_has_its_code(native):
    assert ending(native, "raise SystemExit(5)", 5) == ("failed", {"exit_code": 5})


def test_an_exit_that_is_caught_or_ends_only_a_thread_is_no_end(trainer):
    fault = """threading.Thread(target=sys.exit, args=(2,)).start()
    try: sys.exit(3)
    except SystemExit: pass
with ticktrace.step(): work()
work = int"""
    assert ending(trainer, fault, 0) == ("finished", {})


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGABRT"])
def test_a_signal_is_named_and_still_ends_the_process(native, name):
    state, end = ending(native, f"os.kill(os.getpid(), signal.{name})", -getattr(signal, name))
    assert (state, end["signal"], "oom_kills" in end) == ("dead", name, False)


@pytest.mark.parametrize("enabled", ["before", "after", "never"])
def test_a_crash_has_its_stack_and_faulthandler_prints_its_own_once(native, enabled):
    enable = "faulthandler.enable(); " if enabled == "after" else ""
    command = native.script(BEGIN.format(f"{enable}ctypes.string_at(0)"))
    variables = {"PYTHONFAULTHANDLER": "1"} if enabled == "before" else {}
    done = native.run(command, -signal.SIGSEGV, **variables)
    assert done.stderr.count("Fatal Python error") == (enabled != "never")
    ((report, _),) = ship_all(native.rings)
    end = observations(report)["process end"]
    assert (end["signal"], functions(end["stack"])[:2]) == ("SIGSEGV", ["string_at", "work"])


def test_the_scripts_own_handlers_are_seen_and_called_as_ever(trainer):
    source = """
        import faulthandler, os, signal, sys, time
        with ticktrace.step(): pass
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        calls = []
        def handler(number, frame): calls.append(number)
        assert signal.signal(signal.SIGTERM, handler) == signal.SIG_DFL
        assert signal.signal(signal.SIGHUP, signal.SIG_IGN) == signal.SIG_DFL
        faulthandler.register(signal.SIGUSR1, sys.stdout)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM):
            signal.raise_signal(number)
        assert calls == [signal.SIGTERM] * 2 and signal.getsignal(signal.SIGTERM) is handler
        """
    assert trainer.run(trainer.script(source)).stdout.count("Current thread") == 1
    ((report, _),) = ship_all(trainer.rings)
    assert report.state == "finished"


def test_a_forked_childs_end_is_not_its_parents(native):
    fault = "pid = os.fork() or os.kill(os.getpid(), signal.SIGTERM); os.waitpid(pid, 0)"
    assert ending(native, fault, 0) == ("finished", {})


def test_with_its_hooks_off_a_trainer_has_no_thread_and_no_handler(native):
    source = """
        import os, sys
        with ticktrace.step(): pass
        caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        print(len(os.listdir("/proc/self/task")), int(caught[0].split()[1], 16) >> 14 & 1)
        """
    assert native.run(native.script(source)).stdout == "2 1\n"
    done = native.run(native.script(source), TICKTRACE_HOOKS_OFF="stacks,exit,resources")
    assert done.stdout == "1 0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "writer", "innermost"),
    [
        ("time.sleep(1000)", "c", "work"),
        ("time.sleep(1000)", "python", "work"),
        ("re.match('(a*)*b', 'a' * 99)", "c", "match"),
    ],
    ids=["asleep", "asleep, with the Python writer", "holding the GIL"],
)
def test_a_stuck_trainers_stack_needs_only_the_rings_folder(
    native, unshare, fault, writer, innermost
):
    """The shipper is in a process namespace of its own, as a restricted pod's sidecar is."""
    native.start(native.script(BEGIN.format(fault)), TICKTRACE_WRITER=writer, TICKTRACE_JOB="j")
    native.worker("serve")
    native.start([*unshare, "--pid", "--fork", "--kill-child", "--mount-proc", *TICKTRACE, "ship"])
    eventually(native.jobs)

    def findings():
        time.sleep(1)
        return json.loads(native.command("report", "--job=j", "--json").stdout)["findings"]

    (hang,) = eventually(findings)
    assert functions(hang["evidence"]["stack"])[0] == innermost


@pytest.mark.slow
def test_a_sample_interrupts_no_system_call(native):
    fault = "print(ctypes.CDLL(None).usleep(4_500_000))"
    assert native.run(native.script(BEGIN.format(fault))).stdout == "0\n"
    (notes,) = native.rings.glob("*.lock")
    assert functions(json.loads(notes.read_text())["sample"]["stack"])[0] == "work"


@pytest.mark.parametrize(
    "notes", [b"", b"{", b"\xff\xfe", b'{"version":2,"exception":5}', b'{"exit":{"tick":-1}}']
)
def test_notes_that_cannot_be_read_cost_only_their_details(native, notes):
    native.run(native.script(BEGIN.format("1 / 0")), 1)
    (path,) = native.rings.glob("*.lock")
    path.write_bytes(notes)
    (stream,) = open_streams(native.rings)
    report, _ = ship(stream)
    assert (report.state, report.events) == ("failed", 3)
    assert observations(report)["process end"] == {"exit_code": 1}


NATIVE_LIBRARY = """
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
static struct sigaction previous;
static char *page;
static void pass_on(int number, siginfo_t *info, void *context) {
    if (previous.sa_handler != SIG_DFL) previous.sa_sigaction(number, info, context);
}
static void allow_page(int number, siginfo_t *info, void *context) {
    if (info->si_addr != page) _exit(9);
    mprotect(page, 1, PROT_READ | PROT_WRITE);
}
static void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
    sigaction(number, &action, &previous);
}
void handle_sigterm(void) { handle(SIGTERM, pass_on); }
void guard_page(void) {
    page = mmap(0, 1, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    handle(SIGSEGV, allow_page);
}
void touch_page(void) { *page = 1; }
/* As for a dead file server: only a signal that kills ends this wait. */
void wait_killably(void) {
    pid_t parent = getpid();
    if (vfork()) return;
    kill(parent, SIGTERM);
    while (getppid() == parent) usleep(1000);
    _exit(0);
}
"""
STEP = "ticktrace.step().__enter__()"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (f"{STEP}; library.handle_sigterm(); signal.raise_signal(signal.SIGTERM)", 0),
        (f"faulthandler.enable(); library.guard_page(); {STEP}; library.touch_page()", 0),
        (f"{STEP}; library.wait_killably()", -signal.SIGTERM),
        (f"{STEP}; type('Job', (), {{'quit': sys.exit}})().quit()", 0),
        (f"{STEP}; pickle.loads(pickle.dumps(sys.exit))(3)", 3),
    ],
    ids=["a handler that chains", "a crash that is mended", "a killable wait", "exit", "pickled"],
)
def test_the_job_ends_as_it_does_untraced(native, source, code):
    (native.folder / "library.c").write_text(NATIVE_LIBRARY)
    native.run(["cc", "-shared", "-fPIC", "library.c", "-o", "library.so"])
    imports = "import ctypes, faulthandler, pickle, signal, sys"
    command = native.script(f"{imports}\nlibrary = ctypes.CDLL('./library.so')\n{source}")
    native.run(command, code, TICKTRACE_DISABLE="1")
    native.run(command, code)


def test_the_first_of_two_signals_in_one_step_is_the_one_that_counts(native):
    fault = """signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM); ticktrace.mark("saved"); signal.raise_signal(15)"""
    native.run(native.script(BEGIN.format(fault)))
    ((report, events),) = ship_all(native.rings)
    starts_ns = {event["name"]: event["start_ns"] for event in events}
    assert observations(report)["caught signal"]["signal"] == "SIGTERM"
    assert starts_ns["caught signal"] < starts_ns["saved"]


@pytest.mark.slow
def test_a_dump_of_threads_that_run_does_not_crash_the_job(native):
    fault = """sys.setswitchinterval(100); sys.setrecursionlimit(2000)
    def descend(depth): return depth and descend(depth - 1)
    deadline = time.monotonic() + 6
    while time.monotonic() < deadline: descend(900)"""
    assert ending(native, fault, 0) == ("finished", {})
