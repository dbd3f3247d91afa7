"""The files of a capture, where the library and the shipper are of different releases."""

import json
import sys

import pytest

from tests.compatibility import release
from tests.support.deployment import TICKTRACE, eventually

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


@pytest.mark.parametrize(
    ("command", "library_python"),
    [
        pytest.param(release.OLD_TICKTRACE, sys.executable, id="old shipper, new library"),
        pytest.param(TICKTRACE, release.PYTHON, id="new shipper, old library"),
    ],
)
def test_a_library_obeys_the_request_file_of_the_other_releases_shipper(
    local, command, library_python
):
    shipper = local.start([*command, "ship"])
    _, script = local.script(AWAITS_A_REQUEST)
    trainer = local.start([library_python, script], TICKTRACE_SHIPPER="external")
    eventually((local.folder / "data" / "log").is_dir)
    settings = "--mstx", "--start-step=10", "--schedule=wait=1,active=2,repeat=2"
    local.run([*command, "capture", "--job=train", *settings, "-o", "capture.json"])
    assert trainer.wait() == 0
    shipper.terminate()
    shipper.wait()

    local.command("serve", "--drain")
    captured = local.query("SELECT step FROM events WHERE name = 'captured' ORDER BY step")
    assert [row["step"] for row in captured] == [11, 12, 14, 15]
    answers = local.query("SELECT args FROM events WHERE name = 'capture request' ORDER BY index")
    assert [json.loads(row["args"])["state"] for row in answers] == ["saved", "saved", "done"]
    assert trainer.log.read_text() == ""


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
