"""The files of a capture, where the library and the shipper are of different releases."""

import json

import pytest

from tests.compatibility import release
from tests.support.deployment import TICKTRACE, eventually
from ticktrace._shared import layout
from ticktrace_shipper.ring_file import RingFile

pytestmark = pytest.mark.slow

AWAITS_A_REQUEST = """
    import glob, time
    def train(steps):
        for number in steps:
            with ticktrace.step(number):
                ticktrace.mstx.mark("captured")
                time.sleep(0.02)

    while not glob.glob("rings/*.requests"):
        train([0])
    print(open(*glob.glob("rings/*.requests")).read())
    train([0] * 20)  # The shipper tells the trainer only after it has written the file.
    train(range(1, 20))
    """
# A stand-in for PyTorch, so that the test knows what the profiler's trace holds.
PROFILED = """
    import json, sys, time
    from unittest.mock import MagicMock

    def export_chrome_trace(path):
        with open(path, "w") as file:
            json.dump({"baseTimeNanoseconds": began_ns, "traceEvents": operators}, file)

    torch = sys.modules["torch"] = MagicMock()
    torch.autograd._profiler_enabled.return_value = False
    torch.autograd.profiler.record_function = type("record_function", (), {})
    torch.profiler.profile.return_value.export_chrome_trace = export_chrome_trace

    began_ns = time.time_ns()
    operators = []
    with ticktrace.profile(steps="1-2"):
        for number in ticktrace.steps(range(4)):
            time.sleep(0.01)
            operator = {"ph": "X", "name": f"aten::mm {number}", "cat": "cpu_op", "dur": 5}
            operator |= {"ts": (time.time_ns() - began_ns) // 1000, "pid": 1, "tid": 1}
            operators.append(operator | {"args": {"rows": number}})
            time.sleep(0.01)
    """


def capture_by(local, command):
    """Requests a capture of a job with the old library. Returns the request file's content."""
    shipper = local.start([*command, "ship"])
    _, script = local.script(AWAITS_A_REQUEST)
    trainer = local.start([release.PYTHON, script], TICKTRACE_SHIPPER="external")
    eventually((local.folder / "data" / "log").is_dir)
    settings = "--mstx", "--start-step=10", "--schedule=wait=1,active=2,repeat=2"
    local.run([*command, "capture", "--job=train", *settings, "-o", "capture.json"])
    assert (trainer.wait(), trainer.log.read_text()) == (0, "")
    shipper.terminate()
    shipper.wait()
    return trainer.stdout.read()


def assert_obeyed(local, attempt="true"):
    local.command("serve", "--drain")
    captured = local.query(f"FROM events WHERE name = 'captured' AND {attempt} ORDER BY step")
    assert [row["step"] for row in captured] == [11, 12, 14, 15]
    answers = local.query(
        f"FROM events WHERE name = 'capture request' AND {attempt} ORDER BY index"
    )
    assert [json.loads(row["args"])["state"] for row in answers] == ["saved", "saved", "done"]


def test_the_old_library_obeys_the_request_file_of_todays_shipper(local):
    capture_by(local, TICKTRACE)
    assert_obeyed(local)


def test_todays_library_obeys_the_request_file_of_the_old_shipper(local):
    """That shipper cannot read today's ring, so the test hands its file on."""
    content = capture_by(local, release.OLD_TICKTRACE)
    local.command("serve", "--drain")
    variables = {"TICKTRACE_SHIPPER": "external", "TICKTRACE_ATTEMPT": "new"}
    trainer = local.start(local.script(AWAITS_A_REQUEST), **variables)
    (path,) = eventually(lambda: list(local.rings.glob("*.ring")))
    (written := local.folder / "written").write_text(content)
    written.replace(path.with_suffix(".requests"))
    RingFile(path).header[layout.REQUESTS] += 1
    assert (trainer.wait(), trainer.log.read_text()) == (0, "")
    assert_obeyed(local, "attempt = 'new'")


def test_todays_shipper_stores_the_capture_file_of_the_old_library(local, old):
    assert local.run(old.script(PROFILED), RANK="3").stderr == ""
    assert len(list(local.rings.glob("*.capture"))) == 1

    local.command("serve", "--drain")
    sql = "SELECT name, rank, step, duration_ns, args FROM events WHERE category = 'cpu_op'"
    assert [tuple(row.values()) for row in local.query(f"{sql} ORDER BY step")] == [
        ("aten::mm 1", 3, 1, 5000, '{"rows":1}'),
        ("aten::mm 2", 3, 2, 5000, '{"rows":2}'),
    ]
    assert [job["missing"] for job in local.jobs()] == [0]
