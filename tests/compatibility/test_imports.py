"""Today's `import` where the release's left off."""

import json

import pytest

from tests.compatibility.release import OLD_TICKTRACE
from tests.support.ascend import calibrate, op
from tests.support.deployment import TICKTRACE

pytestmark = pytest.mark.slow


def span_line(name):
    return json.dumps({"ph": "X", "name": name, "ts": 1, "dur": 1}).encode() + b"\n"


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def follow(deployment, command, file_count):
    """Follows `profiles` until that many files are imported, and gives what it said of them."""
    process = deployment.start([*command, "import", "--job=followed", "--follow", "profiles"])
    lines = [process.stdout.readline() for _ in range(file_count)]
    process.terminate()
    lines += process.stdout.readlines()
    assert process.wait() == 0, process.log.read_text()
    return sorted(line.strip().split("/")[-1] for line in lines)


def stored_names(deployment):
    return [row["name"] for row in deployment.query("SELECT name FROM events ORDER BY name")]


def test_follow_resumes_from_the_releases_journal_and_adds_nothing_twice(local):
    profile = local.folder / "profiles" / "rank3"
    ranges = profile / "FRAMEWORK" / "mindspore.op_range"
    append(ranges, op(1, 2))
    append(profile / "growing.jsonl", span_line("a") + span_line("b"))
    append(profile / "complete.jsonl", span_line("c"))
    calibrate(profile)
    assert follow(local, OLD_TICKTRACE, file_count=3) == [
        "complete.jsonl: rank 3, 1 events",
        "growing.jsonl: rank 3, 2 events",
        "mindspore.op_range: rank 3, 1 events",
    ]

    append(ranges, op(3, 4))
    append(profile / "growing.jsonl", span_line("d"))
    assert follow(local, TICKTRACE, file_count=2) == [
        "growing.jsonl: rank 3, 1 events",
        "mindspore.op_range: rank 3, 1 events",
    ]
    assert stored_names(local) == [*["Kernel::KernelLaunch::op"] * 2, "a", "b", "c", "d"]
    assert [(job["events"], job["missing"]) for job in local.jobs()] == [(6, 0)]


def test_a_file_that_the_release_imported_adds_nothing_when_it_is_imported_again(local, old):
    append(local.folder / "trace.jsonl", span_line("a") + span_line("b"))
    old.command("import", "--job=imported", "trace.jsonl")
    local.command("import", "--job=imported", "trace.jsonl")
    assert stored_names(local) == ["a", "b"]
