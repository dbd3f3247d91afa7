"""Which embedded log a command uses: one that feeds its own store, on its own host's disk."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.deployment import TICKTRACE, eventually

WAITS = (
    "import sys; ticktrace.mark('m'); print(ticktrace.flush(), flush=True); sys.stdin.readline()"
)
WAITS_AND_MARKS = f"{WAITS}; ticktrace.mark('later')"
MARKS = [sys.executable, "-c", "import ticktrace; ticktrace.mark('m'); ticktrace.flush(30)"]
# Every Python that starts is told that the test's folder is a mount of this kind.
MOUNTED = """
import psutil, types
real = psutil.disk_partitions
mount = types.SimpleNamespace(mountpoint={folder!r}, fstype={kind!r})
psutil.disk_partitions = lambda all: [*real(all), mount]
"""


def start(deployment, *flags, source=WAITS, launcher=(), **variables):
    command = [*launcher, *TICKTRACE, "run", *flags, "--", *deployment.script(source)]
    run = deployment.start(command, **variables)
    assert run.stdout.readline() == "True\n"
    return run


def finish(run):
    assert (run.communicate("\n")[0], run.returncode) == ("", 0)


def stored(deployment):
    folders = deployment.folder.glob("**/events/*")
    return sorted(f"{path.parents[1].name}/{path.name}" for path in folders)


@pytest.mark.slow
@pytest.mark.parametrize("rings", ["", "given"])
def test_runs_at_once_each_write_their_own_store_and_are_seen_there_live(local, rings):
    local.environment["TICKTRACE_RING_DIR"] = str(local.rings) if rings else ""
    flags = [["--store=one"], ["--store=two"], [], ["--store=two"]]
    runs = [start(local, f"--job={job}", *more) for job, more in zip("abcd", flags, strict=True)]
    eventually(lambda: [row["job"] for row in local.jobs("--store=two")] == ["b", "d"])
    for run in runs:
        finish(run)
        assert "1 events" in run.log.read_text()
    assert stored(local) == ["one/a", "store/c", "two/b", "two/d"]
    assert list(local.settings.data_dir.glob("log/*.claim")) == []


def test_an_import_and_a_run_go_to_their_stores_while_serve_keeps_the_scripts(local):
    server = local.worker("serve", "--store=served")
    (local.folder / "trace.json").write_text('[{"ph": "X", "name": "a", "ts": 1, "dur": 1}]')
    local.command("import", "--job=imported", "--store=other", "trace.json")
    local.command("run", "--job=run", "--store=other", "--", *MARKS)
    local.run(MARKS, TICKTRACE_JOB="script")
    eventually(lambda: local.jobs("--store=served"))
    server.terminate()
    assert server.wait() == 0
    assert stored(local) == ["other/imported", "other/run", "served/script"]


def test_what_a_killed_run_has_left_waits_for_its_own_store(local):
    run = start(local, "--job=a", "--store=one")
    run.kill()
    run.communicate("\n")
    told = local.command("run", "--job=b", "--store=two", "--", *MARKS).stderr
    assert f"serve --drain --store {local.folder / 'one'}" in told
    local.command("serve", "--drain")
    assert stored(local) == ["two/b"]
    local.command("serve", "--drain", "--store=one")
    assert stored(local) == ["one/a", "two/b"]


def test_a_run_with_a_store_of_its_own_leaves_what_scripts_have_sent(local):
    local.run(MARKS, TICKTRACE_JOB="script")
    local.command("run", "--job=run", "--store=other", "--", *MARKS)
    local.command("serve", "--drain")
    assert stored(local) == ["other/run", "store/script"]


def test_a_view_shows_no_job_of_another_store(local):
    start(local, "--job=a", "--store=one")
    eventually(lambda: local.jobs("--store=one"))
    assert local.jobs() == local.jobs("--store=two") == []


def test_a_store_keeps_its_log_when_the_data_folder_is_removed(local):
    """The first mark may go with the log, so it is the later one that shows where the job goes."""
    run = start(local, "--job=a", "--store=one", source=WAITS_AND_MARKS)
    local.settings.data_dir.rename(local.folder / "removed")
    local.command("run", "--job=b", "--", *MARKS)
    finish(run)
    assert stored(local) == ["one/a", "store/b"]


def test_a_job_that_outlives_its_run_stays_with_its_store(local):
    script = local.script(WAITS_AND_MARKS)
    leaves = ["sh", "-c", '"$@" <&3 & until [ -e go ]; do sleep 0.1; done', "sh"]
    command = [*TICKTRACE, "run", "--job=a", "--store=one", "--", *leaves, *script]
    run = local.start(["sh", "-c", 'exec "$@" 3<&0', "sh", *command])
    assert run.stdout.readline() == "True\n"
    (local.folder / "go").touch()
    assert run.wait() == 0
    local.command("run", "--job=b", "--", *MARKS)
    run.communicate("\n")
    local.command("serve", "--drain", "--store=one")
    assert [(job["state"], job["events"]) for job in local.jobs("--store=one")] == [("finished", 2)]
    assert stored(local) == ["one/a", "store/b"]


def test_serve_stands_by_while_a_run_has_the_log_and_then_stores_the_scripts(local):
    run = start(local, "--job=a", "--store=one")
    server = local.worker("serve", "--roll-seconds=0")
    assert "this trace sink stands by" in server.log.read_text()
    finish(run)
    local.run(MARKS, TICKTRACE_JOB="script")
    eventually(lambda: stored(local) == ["one/a", "store/script"])


def mount_as(deployment, kind):
    source = MOUNTED.format(folder=str(deployment.folder), kind=kind)
    (site := deployment.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(source)
    deployment.environment["PYTHONPATH"] = str(site)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nfs4", "lustre"])
def test_on_a_shared_file_system_the_log_is_on_a_local_disk_and_the_store_stays(local, kind):
    mount_as(local, kind)
    run = start(local, "--job=a")
    eventually(local.jobs)
    finish(run)
    log = Path(local.command("doctor").stdout.split()[2])
    assert (list(local.folder.rglob("*.sqlite")), local.count("job = 'a'")) == ([], 1)
    assert (log.parents[1], log.parent.stat().st_mode & 0o777) == (Path("/var/tmp"), 0o700)
    shutil.rmtree(log.parent)


@pytest.mark.slow
def test_a_log_that_another_host_is_using_is_refused_by_that_hosts_name(local, unshare):
    mount_as(local, "nfs")
    local.environment["TICKTRACE_LOG_DIR"] = str(local.folder / "shared")
    other_host = [*unshare, "--uts", "sh", "-c", 'hostname node-7 && exec "$@"', "sh"]
    run = start(local, "--job=a", launcher=other_host)
    assert "is in use on the host node-7" in local.command("serve", "--drain", code=1).stderr
    assert "is in use on the host node-7" in local.command("run", "--", "true").stderr
    finish(run)
    eventually(lambda: not list(local.folder.glob("shared/log/hosts.v1/*")))
    local.command("serve", "--drain")
    assert stored(local) == ["store/a"]
