"""Traces are their user's or their group's, whatever the umask, and have no credentials."""

import io
import json
import multiprocessing
import os
import stat
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.conftest import require
from tests.support.deployment import TICKTRACE
from ticktrace_cli.main import app

TEAM, FIRST_USER, SECOND_USER = 54_320, 54_321, 54_322
SECRET = "Xq7zXq7zXq7z"


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.slow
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
    assert [stat.S_IMODE(path.stat().st_mode) for path in inside] == [0o700] * max(len(inside), 6)


def import_a_file(data_dir, name):
    """Gives how many events the job then has."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(f'[{{"ph": "X", "name": "{name}", "ts": 1, "dur": 1}}]', file=file, flush=True)
        app(["import", f"--dir={data_dir}", "--job=j", file.name], standalone_mode=False)
    with redirect_stdout(io.StringIO()) as output:
        app(["jobs", f"--dir={data_dir}", "--json"], standalone_mode=False)
    return json.loads(output.getvalue())[0]["events"]


def as_user(user, groups, call, *arguments):
    """In a fork that has its modules loaded, since another user may not be able to read them."""

    def main():
        with tempfile.TemporaryDirectory() as scratch:
            import_a_file(scratch, "first")
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        results.put(call(*arguments))

    forks = multiprocessing.get_context("fork")
    results = forks.SimpleQueue()
    (process := forks.Process(target=main)).start()
    process.join()
    assert process.exitcode == 0
    return results.get()


@pytest.mark.parametrize(("mode", "below"), [(0o2770, "."), (0o770, "."), (0o2775, "data")])
def test_in_a_groups_folder_a_second_user_reads_and_writes_and_a_stranger_does_not(mode, below):
    require(os.geteuid() == 0, "root, to become other users,")
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        (shared := Path(name, "shared")).mkdir()
        os.chown(shared, 0, TEAM)
        shared.chmod(mode)
        assert as_user(FIRST_USER, [TEAM], import_a_file, shared / below, "one") == 1
        assert as_user(SECOND_USER, [TEAM], import_a_file, shared / below, "two") == 2
        files = [path for path in shared.rglob("*") if path.is_file()]
        readable = lambda: sum(os.access(path, os.R_OK) for path in files)  # noqa: E731
        assert as_user(SECOND_USER, [], readable) == 0


def test_a_credential_reaches_no_file_from_a_span_an_open_span_a_name_or_a_profile(trainer):
    source = f"""
        import os
        with ticktrace.profile(), ticktrace.step():
            ticktrace.mark("get https://me:{SECRET}@host/x", tokens=4096, api_key="{SECRET}")
        ticktrace.range_start("open", password="{SECRET}")
        os._exit(0)
        """
    trainer.run(trainer.script(source))
    trainer.command("serve", "--drain")
    rows = trainer.query("SELECT name, args FROM events WHERE category = 'user' ORDER BY name")
    assert [tuple(row.values()) for row in rows] == [
        ("get https://me:<redacted>@host/x", '{"tokens":4096,"api_key":"<redacted>"}'),
        ("open", '{"password":"<redacted>"}'),
    ]
    (profile,) = trainer.folder.rglob("trace_view.json")
    assert ("4096" in profile.read_text(), SECRET in profile.read_text()) == (True, False)
