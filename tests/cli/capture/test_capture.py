import re
import signal

import pytest

from tests.support.deployment import TICKTRACE, eventually
from tests.support.jobs import Job
from tests.support.traces import load_trace

CAPTURE = "capture", "--job=train", "--mstx", "-o", "t.json"


@pytest.mark.slow
def test_the_chosen_ranks_record_the_same_steps_on_a_schedule_with_their_host(local):
    local.worker("ship")
    job = Job(local, 3)
    plan = "--schedule=wait=1,active=20,repeat=2", "--host-sys=mem"
    errors = local.command(*CAPTURE, "--ranks=1-2", *plan).stderr
    assert "the job runs neither PyTorch nor MindSpore" in errors
    first = int(re.search(r"asking rank 1-2 for steps (\d+)-", errors)[1])
    steps = [n for n in range(first, first + 41) if n != first + 20]

    refused = local.command(*CAPTURE, "--ranks=2-4,7", code=2).stderr
    assert "rank 3-4,7 is not running; these are: 0-2" in refused
    late = local.command(*CAPTURE, "--steps=0-1", "--ranks=0", code=1).stderr
    assert "rank 0: it had passed the first step" in late
    job.stop()
    job.answers()
    assert job.captured() == {1: steps, 2: steps}
    trace = load_trace(local.folder / "t.json")
    assert sorted(e["args"]["step"] for e in trace.phase("X", "step")) == sorted(steps * 2)
    assert set(trace.names("C")) == {"memory_available_bytes", "memory_used_bytes"}


@pytest.mark.slow
def test_a_capture_ends_where_step_numbers_begin_again_and_has_only_its_own_epoch(local):
    local.worker("ship")
    script = local.script("""
        import glob, os, time
        def train(*steps):
            for step in steps:
                with ticktrace.step(step):
                    time.sleep(0.02)
        train(0, 1, 2, 3)
        while not glob.glob("rings/*.requests"):
            train(*[0] * 10)
        train(*[0] * 50, 1, 2, 3)
        while not os.path.exists("stop"):
            train(0)
        """)
    job = local.start(script, TICKTRACE_SHIPPER="external")
    eventually((local.settings.data_dir / "log").is_dir)
    local.command(*CAPTURE, "--steps=2-50")
    (local.folder / "stop").touch()
    job.wait()
    assert [e["args"]["step"] for e in load_trace(local.folder / "t.json").phase("X", "step")] == [
        2,
        3,
    ]


@pytest.mark.slow
def test_a_request_is_called_off_by_an_interrupt_and_by_its_timeout(local):
    local.worker("ship")
    job = Job(local, 1)
    far = "--start-step=1000000"
    capture = local.start([*TICKTRACE, *CAPTURE, far])
    eventually(lambda: list(local.rings.glob("*.requests")))
    capture.send_signal(signal.SIGINT)
    assert capture.wait() != 0
    assert "(--timeout)" in local.command(*CAPTURE, far, "--timeout=3", code=1).stderr
    eventually(lambda: job.answers() == [(0, "expired")] * 2)
    job.stop()
    assert not (local.folder / "t.json").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--profiler-level=Level9"], "profiler_level is 'Level9', expected one of LevelNone"),
        (["--aic-metrics=Fast"], "aic_metrics is 'Fast'"),
        (["--host-sys=cpu,gpu"], "expected one of cpu, mem"),
        (["--ranks=3-1"], "--ranks has '3-1'"),
        (["--steps=0"], "--steps is 0"),
        (["--steps=0-99999999999"], "at most 10,000 steps"),
        (["--steps=1-2", "--start-step=1"], "--start-step needs a count"),
        (["--schedule=wait=1,active=0"], "the schedule's active is 0"),
        (["--schedule=wait=9,active=1", "--steps=5"], "records none of --steps"),
        (["--schedule=often"], "expected wait and active"),
        (["--token-range=5"], "token_range is '5'"),
        (["-o", "t.txt"], "expected a name that ends in"),
        ([], "there is no log in"),
    ],
)
def test_an_invalid_value_is_an_error(local, flags, cause):
    assert cause in local.command(*CAPTURE, *flags, code=2).stderr
