"""Whatever fails in tracing, the command runs, and `run` ends soon after it with its code."""

import re
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.support.deployment import TICKTRACE, eventually

WAITS = """
    import os, sys
    ticktrace.mark("before"); ticktrace.flush(); print(os.getpid(), flush=True)
    sys.stdin.readline()
    ticktrace.mark("after"); sys.exit(7)
    """
RAN = [sys.executable, "-c", "import ticktrace; ticktrace.mark('m'); print('ran'); exit(7)"]


def start(deployment):
    run = deployment.start([*TICKTRACE, "run", "--", *deployment.script(WAITS)])
    run.trainer = int(run.stdout.readline())
    eventually(lambda: list(deployment.settings.data_dir.glob("log/*.traces.0.lock")))
    return run


def finish(run):
    run.communicate("\n", timeout=100)
    assert run.returncode == 7, run.log.read_text()
    return run.log.read_text()


def test_when_the_data_folder_is_removed_it_says_so_and_stores_what_follows(local):
    run = start(local)
    local.settings.data_dir.rename(local.folder / "removed")
    shutil.rmtree(local.folder / "removed")
    assert "was removed" in finish(run)
    assert local.count("name = 'after'") == 1


@pytest.mark.parametrize("data_dir", ["", "absolute"])
def test_it_starts_from_a_folder_that_has_gone(local, data_dir):
    shell = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$@"', "sh"]
    variables = {} if data_dir else {"TICKTRACE_DIR": ""}
    done = local.run([*shell, *TICKTRACE, "run", "--", *RAN], code=7, **variables)
    assert (done.stdout, "runs untraced" in done.stderr) == ("ran\n", not data_dir)
    assert local.store.exists() == bool(data_dir)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TICKTRACE_BROKERS", "kafka://host"),
        ("TICKTRACE_SPOOL_MEGABYTES", "1G"),
        ("TICKTRACE_FILES", "json"),
        ("TICKTRACE_STORE", "nowhere://bucket"),
        ("TICKTRACE_DIR", "/dev/null/data"),
    ],
)
def test_a_wrong_setting_is_named_and_the_command_runs(local, variable, value):
    done = local.command(
        "run", "--", *RAN, code=7, TICKTRACE_SHIPPER="external", **{variable: value}
    )
    assert (done.stdout, value in done.stderr) == ("ran\n", True), done.stderr


def test_a_standard_error_that_cannot_be_written_changes_nothing(local):
    shell = ["sh", "-c", 'exec "$@" 2>/dev/full', "sh"]
    for flags in ([], ["--files=wrong"]):
        assert local.run([*shell, *TICKTRACE, "run", *flags, "--", *RAN], code=7).stdout == "ran\n"


def tracer_of(run):
    own = psutil.Process(run.pid)
    (tracer,) = (child for child in own.children() if child.cmdline() == own.cmdline())
    return tracer


def test_its_workers_may_be_killed(local):
    run = start(local)
    tracer_of(run).kill()
    assert "serve --drain" in finish(run)
    local.command("serve", "--drain")
    assert local.count() == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_command_ends_the_wait_and_keeps_the_code(local, number):
    run = start(local)
    tracer_of(run).suspend()
    print(file=run.stdin, flush=True)
    eventually(lambda: not psutil.pid_exists(run.trainer))
    time.sleep(0.5)
    run.send_signal(number)
    assert (run.wait(), "after 20 s" in run.log.read_text()) == (7, False)


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["its own", "another's"])
def test_it_does_not_wait_for_ever_for_workers_that_hang(local, whose):
    server = local.worker("sink", "traces") if whose == "another's" else None
    run = start(local)
    (server or tracer_of(run)).send_signal(signal.SIGSTOP)
    # One that is stopped inside a transaction holds up the shipper too.
    assert re.search("the trace (is not|may not be) stored", finish(run))
