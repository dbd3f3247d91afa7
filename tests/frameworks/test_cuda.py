"""Time on a simulated device. The tests for a real one are in `tests/cuda`."""

import os
import subprocess
from pathlib import Path

import pytest

# Streams run their work in order on the monotonic clock. Anything that would wait is absent.
SIMULATED = """
    import contextlib, time, types
    from ticktrace._writer import span
    from ticktrace.integrations._hooks import Hook
    from ticktrace.integrations._loop import loop
    from ticktrace.integrations._torch import cuda

    class Stream:
        def __init__(self, *device, priority=0): self.free_at = 0
        def run(self, seconds, after=0):
            self.free_at = max(self.free_at, after, time.monotonic()) + seconds
            return self.free_at

    class Event:
        def __init__(self, enable_timing): self.at = None
        def record(self, stream): self.at = stream.run(0)
        def query(self): return self.at <= time.monotonic()
        def elapsed_time(self, other):
            assert self.query() and other.query()
            return (other.at - self.at) * 1000

    class Future:
        def __init__(self, at): self.at = at
        def done(self): return True
        def wait(self): current[-1].run(0, self.at)

    @contextlib.contextmanager
    def on(stream):
        current.append(stream); yield; current.pop()

    compute, network, device = Stream(), Stream(), types.SimpleNamespace(index=3)
    current = [compute]
    cuda.attach(Hook("PyTorch", "cuda"), types.SimpleNamespace(
        Stream=Stream, Event=Event, stream=on, current_stream=lambda device: current[-1],
        is_current_stream_capturing=lambda: False,
    ))
    for seq, seconds in enumerate([0.3, 0.3, 1000]):
        cuda.use(device)
        end = loop.forward("Model", True, True); compute.run(0.2); end(None)
        end = loop.backward()
        work = cuda.begin_collective(device, span("all_reduce", "collective", seq=seq), "world", seq)
        work.launched()
        assert work.end_after(Future(network.run(seconds, after=compute.free_at)))
        compute.run(0.1); end(None)
        time.sleep(0.6)
    """  # noqa: E501


def test_a_simulated_device_gets_a_track_flows_and_sequence_numbers(trainer):
    trainer.run(trainer.script(SIMULATED))
    trainer.command("serve", "--drain")
    on_device = trainer.query("""
        SELECT name, step, thread, round(duration_ns / 1e7) AS centiseconds, start_ns FROM events
        WHERE kind = 'span' AND thread LIKE 'CUDA%' AND step = 1 ORDER BY name""")
    assert [tuple(row.values())[:4] for row in on_device] == [
        ("all_reduce", 1, "CUDA 3 collectives", 30),
        ("device backward", 1, "CUDA 3", 10),
        ("device forward", 1, "CUDA 3", 20),
    ]
    assert on_device[1]["start_ns"] - on_device[2]["start_ns"] == pytest.approx(2e8, rel=0.05)
    assert trainer.count("kind = 'flow' AND step = 1 AND peer_thread = 'MainThread'") == 3
    counters = "SELECT name, max(value) AS last FROM events WHERE kind = 'counter' GROUP BY name"
    assert {row["name"]: row["last"] for row in trainer.query(counters)} == {
        "enqueued world": 2,
        "completed world": 1,
    }
    stuck = trainer.query("SELECT name, args FROM events WHERE unfinished")
    assert stuck == [{"name": "all_reduce", "args": '{"seq":2}'}]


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
