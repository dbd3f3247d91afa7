import subprocess

import pytest

from devtools.broker import free_port
from tests.support.deployment import TICKTRACE, eventually
from tests.support.stores import age

TRAIN = "for n in ticktrace.steps(range(5)): pass"


def train(deployment, job, *flags):
    deployment.command("run", f"--job={job}", *flags, "--", *deployment.script(TRAIN))


def answering(deployment, answer, *arguments):
    command = [*TICKTRACE, "delete", *arguments]
    return subprocess.run(
        command, input=answer, env=deployment.environment, capture_output=True, text=True
    )


def names(deployment):
    return [row["job"] for row in deployment.jobs("--all")]


@pytest.mark.slow
def test_it_asks_and_removes_all_of_that_job_and_nothing_of_another(local):
    for job in ("secret*", "secret*", "secret-kept"):
        train(local, job)
    for answer, code in (("n\n", 1), ("\n", 1), ("", 2)):
        done = answering(local, answer, "--job=secret*")
        assert (done.returncode, "nothing is deleted" in done.stderr) == (code, True)
    assert "Delete job 'secret*' from" in done.stderr
    assert "(attempts: 2, files: " in done.stderr
    assert names(local) == ["secret*", "secret*", "secret-kept"]

    assert "Deleted job 'secret*'" in answering(local, "y\n", "--job=secret*").stdout
    assert (names(local), local.count(), list(local.store.rglob("*%2A*"))) == (
        ["secret-kept"],
        10,
        [],
    )
    local.command("serve", "--drain")
    assert names(local) == ["secret-kept"]
    assert "there is no job" in local.command("delete", "--job=secret*", "--yes", code=2).stderr


def test_a_deleted_import_can_be_imported_again(local):
    (local.folder / "t.json").write_text('[{"ph": "X", "name": "a", "ts": 1, "dur": 1}]')
    for _ in range(2):
        local.command("import", "--job=j", "t.json")
        assert local.count() == 1
        local.command("delete", "--job=j", "--yes", TICKTRACE_JOB="another")
        assert names(local) == []


@pytest.mark.slow
def test_nothing_is_deleted_while_the_log_is_away(local):
    train(local, "j")
    away = f"--brokers=127.0.0.1:{free_port()}"
    errors = local.command("delete", "--job=j", "--yes", away, code=1).stderr
    assert ("so nothing is deleted" in errors, names(local)) == (True, ["j"])


def test_what_a_worker_writes_of_a_job_after_its_deletion_is_removed_in_time(local):
    train(local, "j")
    (path,) = local.store.glob("incidents/j/*")
    content = path.read_bytes()
    local.command("delete", "--job=j", "--yes")
    local.settings.open_store().create(f"incidents/j/{path.name}", content)
    local.command("compact")
    assert path.exists()  # A new job's incident may come before its first events.
    age(local.store / "incidents")
    local.command("compact")
    assert list(local.store.glob("*/j")) == []


def test_the_job_is_never_taken_from_the_environment(local):
    assert "--job" in local.command("delete", "--yes", code=2, TICKTRACE_JOB="j").stderr


@pytest.mark.slow
def test_a_running_job_is_refused_and_one_that_a_sink_could_read_again_is_waited_for(either):
    either.command("topics", "create")
    either.worker("serve")
    script = either.script("import sys; ticktrace.mark('m'); ticktrace.flush(); sys.stdin.read()")
    either.start(script, TICKTRACE_JOB="going")
    eventually(lambda: names(either) == ["going"])
    errors = either.command("delete", "--job=going", "--yes", code=2).stderr
    assert "of job 'going' is running" in errors

    either.run(either.script(TRAIN, "other.py"), TICKTRACE_JOB="over")
    eventually(lambda: [row["state"] for row in either.jobs()] == ["running", "finished"])
    either.command("delete", "--job=over", "--yes")
    assert names(either) == ["going"]
