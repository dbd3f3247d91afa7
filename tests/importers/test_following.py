import json

import pytest

from tests.support.archives import tar
from tests.support.ascend import calibrate, op
from tests.support.deployment import TICKTRACE, eventually


def line(name, **more):
    return json.dumps({"ph": "X", "name": name, "ts": 1, "dur": 1} | more) + "\n"


@pytest.mark.slow
def test_a_folder_is_imported_as_it_is_written_and_once_across_a_kill(local):
    profile = local.folder / "not yet there" / "rank3"
    ranges, lines = profile / "FRAMEWORK" / "mindspore.op_range", profile / "events.jsonl"

    def start():
        return local.start([*TICKTRACE, "import", "--job=j", "--follow", profile.parent])

    def append(path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def told(process, count):
        return sorted(process.stdout.readline().split("/")[-1].strip() for _ in range(count))

    first, second = start(), op(3, 4, flow=1)
    append(ranges, op(2, 1, "flow", flow=1) + second[:9])
    append(lines, line("a") + line("b"))
    eventually(lambda: "no host/host_start.log" in first.log.read_text())
    calibrate(profile)
    assert told(first, 2) == [
        "events.jsonl: rank 3, 2 events",
        "mindspore.op_range: rank 3, 1 events",
    ]
    journals = local.folder / "data" / "follow"
    eventually(
        lambda: [len(json.loads(p.read_text())["files"]) for p in journals.glob("*.json")] == [2]
    )
    first.kill()

    append(ranges, second[9:])
    append(lines, line("c"))
    append(profile / "ASCEND_PROFILER_OUTPUT" / "trace_view.json", f"[{line('again')}]")
    append(profile / "late.json", f"[{line('d')[:20]}")
    again = start()
    assert told(again, 2) == [
        "events.jsonl: rank 3, 1 events",
        "mindspore.op_range: rank 3, 2 events",
    ]
    eventually(lambda: "late.json: line 1" in again.log.read_text())
    append(profile / "late.json", f"{line('d')[20:]}]")
    assert told(again, 1) == ["late.json: rank 3, 1 events"]
    again.terminate()
    assert again.wait() == 0
    assert local.export("j").names() == ["Kernel::KernelLaunch::op", "a", "b", "c", "d"]
    assert local.count("kind = 'flow'") == 1


def test_an_archive_that_is_put_in_the_folder_is_imported(local):
    (local.folder / "in").mkdir()
    process = local.start([*TICKTRACE, "import", "--job=j", "--follow", "in"])
    (local.folder / "in" / "rank2.tgz").write_bytes(tar({"t.json": line("a").encode()}))
    assert process.stdout.readline() == "in/rank2.tgz/t.json: rank 2, 1 events\n"
    process.terminate()
    assert (process.wait(), local.export("j").names()) == (0, ["a"])


def test_follow_takes_folders(local):
    (local.folder / "a.json").touch()
    assert (
        "takes folders" in local.command("import", "--job=j", "--follow", "a.json", code=2).stderr
    )
