"""The log, the store and the data folder are their user's, or their group's, whatever the umask."""

import multiprocessing
import os
import stat
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.conftest import require
from tests.support.batches import event, raw
from tests.support.deployment import TICKTRACE
from tests.transport.test_worker import publish
from ticktrace_cli import routing, wiring
from ticktrace_cli.settings import Settings
from ticktrace_store.inventory import Inventory

TEAM, FIRST_USER, SECOND_USER = 54_320, 54_321, 54_322


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("umask", ["022", "002", "000"])
def test_all_that_is_made_is_private(local, umask):
    local.folder.chmod(0o777 & ~int(umask, 8))
    shell = ["sh", "-c", f'umask {umask} && exec "$@"', "sh", *TICKTRACE]
    local.run([*shell, "demo", "--steps=2"])
    server = local.start([*shell, "serve", "--store=deep/store", "--metrics-port=0"])
    local.run([*shell, "doctor", "--store=deep/store"])
    for name in ("data", "deep"):
        assert open_to_others(local.folder / name) == []
    assert server.poll() is None


def test_a_data_folder_that_was_open_to_all_is_closed_from_the_next_run_on(local):
    script = local.script("ticktrace.mark('m')")
    local.command("run", "--", *script)
    for path in local.settings.data_dir.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    local.command("run", "--", *script)
    inside = [local.settings.data_dir / "log", *local.store.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in inside] == [0o700] * 6


def store_an_event(data_dir, stream):
    """Gives how many streams the job then has."""
    with routing.claimed(Settings.resolve(data_dir=str(data_dir))) as settings:
        with closing(settings.open_log()) as log:
            publish(log, raw(event(), stream=stream))
        for make in (wiring.convert, wiring.trace_sink):
            make(settings).run(threading.Event(), drain=True)
    return len(Inventory(settings.open_store(), "job").streams)


def as_user(user, groups, call, *arguments):
    """In a fork, since another user may not be able to read this Python. 99 is an error."""

    def main():
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        try:
            os._exit(call(*arguments))
        except Exception as error:
            print(error, flush=True)
            os._exit(99)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(("mode", "below"), [(0o2770, "."), (0o770, "."), (0o2775, "data")])
def test_in_a_groups_folder_a_second_user_reads_and_writes_and_a_stranger_does_not(mode, below):
    require(os.geteuid() == 0, "root, to become other users,")
    with tempfile.TemporaryDirectory() as name:
        store_an_event(Path(name, "imports"), 1)  # It loads every module that the users need.
        Path(name).chmod(0o755)
        (shared := Path(name, "shared")).mkdir()
        os.chown(shared, 0, TEAM)
        shared.chmod(mode)
        assert as_user(FIRST_USER, [TEAM], store_an_event, shared / below, 1) == 1
        assert as_user(SECOND_USER, [TEAM], store_an_event, shared / below, 2) == 2
        files = [path for path in shared.rglob("*") if path.is_file()]
        readable = lambda: sum(os.access(path, os.R_OK) for path in files)  # noqa: E731
        assert as_user(SECOND_USER, [], readable) == 0
