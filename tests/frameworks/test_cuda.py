"""The hooks on a simulated GPU. The tests for a real one are in `tests/cuda`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import simulated_gpu

GPU = Path(simulated_gpu.__file__).read_text()
# NCCL is played by a process group that is written in Python, below the real ProcessGroup's hooks.
NCCL = """
    from ticktrace.integrations._hooks import Hook
    from ticktrace.integrations._loop import loop
    from ticktrace.integrations._torch import collectives, cuda

    c10d = distributed(backend="undefined", config="cpu:gloo,cuda:nccl")
    cuda.attach(Hook("PyTorch", "cuda"), gpu)
    collectives.hook_groups(Hook("PyTorch", "collectives"), c10d)
    world = c10d.new_world()
    def phase(begin, *work):
        Hook("PyTorch", "forward").wrap(lambda: [each() for each in work], begin)()
    def forward(*work):
        cuda.use(DEVICE)
        phase(lambda: loop.forward("Model", True, True), *work)
    def compute(seconds):
        return lambda: gpu.compute.run(seconds)
    """


def train(trainer, source):
    """The device's spans of step 1, as (name, centiseconds). The job must not have been harmed."""
    lines = [line.removeprefix("    ") for line in (NCCL + source).splitlines()]
    done = trainer.run(trainer.script("\n".join([GPU, *lines, "print(gpu.harms)"])))
    assert (done.stdout, "hook" in done.stderr) == ("[]\n", False), done.stderr
    trainer.command("serve", "--drain")
    rows = trainer.query("""
        SELECT name, round(duration_ns / 1e7) AS centiseconds FROM events
        WHERE kind = 'span' AND thread LIKE 'CUDA 3%' AND step = 1 ORDER BY name, index""")
    return [tuple(row.values()) for row in rows]


def test_ddps_buckets_hold_up_the_device_from_the_last_launch_to_the_end_of_backward(trainer):
    source = """
    def reduce(seconds):
        return lambda: world.allreduce([Tensor(seconds)]) and None  # The reducer lets go of it.
    for seconds in [0.1, 0.1, 1000]:
        forward(compute(0.2))
        phase(loop.backward, reduce(0.05), compute(0.1), reduce(seconds), world.wait_for_all)
        time.sleep(0.5)
    """
    assert train(trainer, source) == [
        ("all_reduce", 0),
        ("all_reduce", 10),
        ("device backward", 20),
        ("device forward", 20),
    ]
    assert trainer.count("kind = 'flow' AND step = 1 AND peer_thread = 'MainThread'") == 4
    counters = "SELECT name, max(value) AS last FROM events WHERE kind = 'counter' GROUP BY name"
    assert {row["name"]: row["last"] for row in trainer.query(counters)} == {
        "enqueued world": 5,
        "completed world": 3,
    }
    stuck = trainer.query("SELECT args FROM events WHERE unfinished AND name = 'all_reduce'")
    assert sorted(json.loads(row["args"])["seq"] for row in stuck) == [4, 5]


def test_a_collective_is_timed_around_the_scripts_own_wait_and_not_at_all_without_one(trainer):
    source = """
    for step in range(3):
        works = []
        forward(
            lambda: works.append(world.allreduce([Tensor(0.3)])),
            compute(0.1),
            lambda: works.pop().wait(),
            lambda: world.broadcast([Tensor(0.05)]) and None,
        )
        phase(loop.backward, compute(0.1))
        world.barrier().wait()
        time.sleep(0.5)
    """
    assert train(trainer, source) == [
        ("all_reduce", 20),
        ("broadcast", 0),
        ("device backward", 10),
        ("device forward", 30),
    ]
    assert trainer.count("unfinished AND category = 'collective'") == 0


def test_letting_go_of_a_collective_runs_no_python_that_could_swallow_an_alarm(trainer):
    """Python ignores an exception in a weak reference's callback, a signal handler's too."""
    source = """
    import sys
    def note_call(frame, event, argument):
        if event == "call":
            gpu.harms.append(f"ran {frame.f_code.co_name}")
    def let_go():
        work = world.broadcast([Tensor(0.05)])
        sys.setprofile(note_call)
        del work
        sys.setprofile(None)
    for step in range(3):
        forward(let_go)
        phase(loop.backward, compute(0.1))
        time.sleep(0.2)
    """
    assert ("broadcast", 0) in train(trainer, source)


def test_the_simulated_gpu_notices_a_future_and_another_device(local):
    source = """
work = distributed("nccl", "cuda:nccl").new_world().allreduce([Tensor(0)])
work.get_future().wait()
with gpu.stream(gpu.Stream(DEVICE)): pass
gpu.synchronize()
print(gpu.harms)
"""
    assert local.run(local.script(GPU + source)).stdout.strip() == str(
        ["asked for a future", "waited on a future", *["touched GPU 0"] * 2]
    )


CAPTURES = """
    # The real profiler, which is told that this process has a context on GPU 3 alone.
    for name in ("is_initialized", "current_device", "device_count", "device", "current_stream"):
        setattr(torch.cuda, name, getattr(gpu, name))
    torch._C._cuda_hasPrimaryContext = lambda device: device == DEVICE.index
    torch.cuda.CUDAGraph = type("CUDAGraph", (), {})
    stop, at_stops = torch.autograd.profiler._disable_profiler, []
    def note_stop():
        gpu.synchronize()  # as the profiler does when it has recorded CUDA
        at_stops.append(os.environ.get("TEARDOWN_CUPTI"))
        return stop()
    torch.autograd.profiler._disable_profiler = note_stop
    def capture(steps=1, **settings):
        with ticktrace.profile(activities=["CPU"], **settings):
            for _ in ticktrace.steps(range(steps)): torch.ones(1)
    capture()
    capture(2, schedule=ticktrace.schedule(wait=0, active=1, repeat=2))
    with gpu.device(DEVICE), torch.profiler.profile(): pass
    graph = torch.cuda.CUDAGraph()
    capture()
    print(json.dumps([at_stops, gpu.harms]))
    """


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("variables", "at_stops"),
    [
        ({}, ["1", None, "1", None, None]),
        ({"TEARDOWN_CUPTI": "0"}, ["0"] * 5),
        ({"TEARDOWN_CUPTI": "1"}, ["1"] * 5),
    ],
)
def test_a_capture_detaches_cupti_where_that_is_safe_and_keeps_to_its_own_gpu(
    pytorch, variables, at_stops
):
    """Not before another cycle, not for the script's own profiler, and not with a CUDA graph."""
    source = "import json\n" + GPU + "if True:" + CAPTURES
    assert json.loads(pytorch.trace(source, **variables).stdout) == [at_stops, []]


def test_the_gpu_suite_gets_as_far_as_the_gpu_on_a_python_without_ticktrace(pytorch):
    variables = {"TICKTRACE_TEST_PYTORCH": str(pytorch.python), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["make", "test-cuda"],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "sees no GPU; name another Python in TICKTRACE_TEST_PYTORCH" in done.stderr
