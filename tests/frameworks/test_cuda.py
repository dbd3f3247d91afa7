"""The hooks on a simulated GPU. The tests for a real one are in `tests/cuda`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.gpu_scripts import GPU, script


def train(trainer, source, ending="gpu.synchronize(DEVICE)"):
    """The device's spans of step 1, as (name, centiseconds). The job must not have been harmed."""
    done = trainer.run(trainer.script(script(source + ending)))
    assert (done.stdout, "hook" in done.stderr) == ("[]\n", False), done.stderr
    trainer.command("serve", "--drain")
    rows = trainer.query("""
        SELECT name, round(duration_ns / 1e7) AS centiseconds FROM events
        WHERE kind = 'span' AND thread LIKE 'CUDA 3%' AND step = 1 ORDER BY name, duration_ns""")
    return [tuple(row.values()) for row in rows]


def test_ddps_buckets_hold_up_the_device_only_once_backward_has_nothing_left_to_compute(trainer):
    source = """
    for seconds in [0.2, 0.2, 1000]:
        get_ahead()
        forward(compute(0.2))
        backward(bucket(0.05), compute(0.1), bucket(seconds, is_last=True), compute(0.05))
    """
    assert train(trainer, source, ending="") == [
        ("all_reduce", 20),
        ("all_reduce", 30),
        ("device backward", 30),
        ("device forward", 20),
        ("wait all_reduce", 15),
    ]
    assert trainer.count("kind = 'flow' AND step = 1 AND peer_thread = 'MainThread'") == 4
    counters = "SELECT name, max(value) AS last FROM events WHERE kind = 'counter' GROUP BY name"
    assert {row["name"]: row["last"] for row in trainer.query(counters)} == {
        "enqueued world": 5,
        "completed world": 3,
        "training loss": 1,
    }
    stuck = trainer.query("SELECT args FROM events WHERE unfinished AND name = 'all_reduce'")
    assert sorted(json.loads(row["args"])["seq"] for row in stuck) == [4, 5]


def test_a_collective_is_timed_around_the_scripts_own_wait_and_not_at_all_without_one(trainer):
    source = """
    for step in range(3):
        get_ahead()
        works = []
        forward(
            lambda: works.append(world.allreduce([Tensor(0.3)])),
            compute(0.1),
            lambda: works.pop().wait(),
            lambda: world.broadcast([Tensor(0.05)]) and None,
        )
        backward(compute(0.1))
        world.barrier().wait()
    """
    assert train(trainer, source) == [
        ("all_reduce", 30),
        ("broadcast", 0),
        ("device backward", 10),
        ("device forward", 30),
        ("wait all_reduce", 20),
    ]
    assert trainer.count("unfinished AND category = 'collective'") == 0


def test_the_scripts_own_wait_for_a_future_is_timed_though_it_has_let_go_of_the_work(trainer):
    source = """
    for step in range(3):
        get_ahead()
        futures = []
        forward(compute(0.05))
        backward(
            lambda: futures.append(world.allreduce([Tensor(0.3)]).get_future().then(print)),
            compute(0.1),
        )
        futures.pop().wait()
        for own in ("asked for a future", "waited on a future"): gpu.harms.remove(own)
    """
    assert train(trainer, source) == [
        ("all_reduce", 30),
        ("device backward", 10),
        ("device forward", 5),
        ("wait all_reduce", 20),
    ]


def test_a_synchronous_collective_blocks_unless_it_is_on_another_stream(trainer):
    source = """
    for step in range(3):
        get_ahead()
        forward(compute(0.1), all_reduce(0.02))
        backward(on_side_stream(all_reduce(0.15)), compute(0.1), wait_for_side)
    """
    assert train(trainer, source) == [
        ("all_reduce", 2),
        ("all_reduce", 15),
        ("device backward", 15),
        ("device forward", 12),
        ("wait all_reduce", 5),
    ]
    rows = trainer.query("SELECT args FROM events WHERE name = 'all_reduce' AND step = 1")
    assert sorted("async" in row["args"] for row in rows) == [False, True]


def test_a_batch_of_messages_lasts_until_the_wait_for_its_one_work(trainer):
    source = """
    for step in range(3):
        get_ahead()
        forward(compute(0.05))
        world._start_coalescing(DEVICE)
        assert [world.send([Tensor(0.1)], 1, 0), world.recv([Tensor(0.1)], 1, 0)] == [None, None]
        world._end_coalescing(DEVICE).wait()
        backward()
    """
    found = [each for each in train(trainer, source) if not each[0].startswith("device")]
    assert found == [("recv", 20), ("send", 20), ("wait recv", 20), ("wait send", 20)]


def test_each_replay_of_a_graph_is_a_span_and_a_step_and_its_capture_is_neither(trainer):
    source = """
    graph = gpu.CUDAGraph()
    cuda.timer_for(DEVICE)
    graph.capture_begin()
    forward(compute(0.02))
    backward(compute(0.03), loss=2.0)
    graph.capture_end()
    get_ahead()
    for step in range(4): graph.replay()
    """
    assert train(trainer, source) == [("device graph", 5)]
    assert [trainer.count(f"name = '{name}'") for name in ("step", "graph", "compile")] == [4, 4, 1]
    assert trainer.count("name = 'training loss' AND value = 2") == 4


def test_a_forward_pass_that_is_compiled_to_many_graphs_is_no_rollout(trainer):
    source = """
    graphs = [gpu.CUDAGraph() for _ in range(4)]
    for graph in graphs:
        graph.capture_begin(); compute(0.001)(); graph.capture_end()
    loop.add_optimizer(gpu)
    for step in range(3):
        data(0)
        for graph in graphs: graph.replay()
        backward()
        phase(lambda: loop.optimizer(gpu))
    """
    train(trainer, source)
    assert [trainer.count(f"name = '{name}'") for name in ("forward", "rollout")] == [12, 0]


def test_the_loss_is_read_once_the_device_has_it_and_keeps_its_step(trainer):
    source = """
    for step in range(3):
        get_ahead()
        forward(compute(0.1))
        backward(loss=step / 2)
    """
    train(trainer, source)
    losses = trainer.query("SELECT step, value FROM events WHERE name = 'training loss'")
    assert sorted(tuple(row.values()) for row in losses) == [(0, 0), (1, 0.5), (2, 1)]


def test_no_collective_shows_as_open_while_the_host_waits_for_data(trainer):
    source = """
    forward(compute(0.1), all_reduce(0.01))
    backward()
    phase(lambda: loop.data(1), lambda: print(gpu.harms, flush=True), lambda: os._exit(0))
    """
    train(trainer, source)
    assert trainer.query("SELECT name FROM events WHERE unfinished") == [{"name": "data"}]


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
        get_ahead()
        forward(let_go)
        backward(compute(0.1))
    """
    assert ("broadcast", 0) in train(trainer, source)


def test_the_simulated_gpu_notices_a_future_and_another_device(local):
    source = """
work = world.allreduce([Tensor(0)])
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


def test_the_gpu_suite_reads_the_rings_of_today(pytorch):
    source = """
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=0, world_size=1)
    model = DDP(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ticktrace.profile(steps="2", output_path="capture"):
        for step in range(4):
            train(model, optimizer, torch.ones(4, 8))
    print(json.dumps(None))
    dist.destroy_process_group()
    """
    script = f"""
from tests.cuda.harness import json, run
print(json.dumps(run({source!r})[0].in_step(2)["all_reduce"].args))
"""
    root = Path(__file__).parents[2]
    args = json.loads(subprocess.check_output([pytorch.python, "-c", script], cwd=root))
    assert (args["bytes"], args["async"]) == (36, True)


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
