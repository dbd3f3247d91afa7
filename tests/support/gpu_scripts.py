"""Training scripts for the simulated GPU, with the real hooks on it."""

import textwrap
from pathlib import Path

from tests.support import simulated_gpu

GPU = Path(simulated_gpu.__file__).read_text()
_HOOKED = """
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._loop import loop
from ticktrace.integrations._torch import (
    collectives, cuda, cuda_graphs, flight_recorder, loss, nccl, phases, process_groups
)

hook = Hook("PyTorch", "cuda")
for attach in (cuda.attach, nccl.hook_stream_waits, cuda_graphs.hook_graphs): attach(hook, gpu)
for attach in (process_groups.hook_creation, collectives.hook_methods): attach(hook, simulated_c10d)
flight_recorder.hook_status(hook, simulated_c10d)
for attach in (phases.hook_backward, loss.hook_loss): attach(hook, simulated_torch)

def phase(begin, *work):
    hook.wrap(lambda: [each() for each in work], begin)()
def data(seconds):
    phase(lambda: loop.data(1), lambda: time.sleep(seconds))
def forward(*work):
    cuda.timer_for(DEVICE)
    phase(lambda: loop.forward("Model", True, True), *work)
def backward(*work, loss=1.0):
    simulated_torch.autograd.backward(Tensor(value=loss), work=work)
def compute(seconds):
    return lambda: gpu.current_stream(DEVICE).run(seconds)
def get_ahead():
    # The device ends the last step, and is then busy while the host queues the next one.
    gpu.synchronize(DEVICE)
    gpu.compute.run(0.15)
def all_reduce(seconds):
    return lambda: world.allreduce([Tensor(seconds)], Options(is_async=False))

def bucket(seconds, is_last=False):
    # DDP's reducer lets go of each Work, and waits out of the hooks' sight.
    def launch():
        end = world.allreduce([Tensor(seconds)]).end
        if is_last: engine.queue_callback(lambda: gpu.compute.follow(end))
    return launch

side = gpu.Stream(DEVICE)
def on_side_stream(work):
    # As FSDP launches its collectives.
    def launch():
        side.wait_stream(gpu.compute)
        with gpu.device(DEVICE), gpu.stream(side): work()
    return launch
def wait_for_side():
    gpu.compute.wait_stream(side)
"""


def script(source):
    """The whole script, which prints what would have harmed a real job."""
    return "\n".join([GPU, _HOOKED, textwrap.dedent(source), "print(gpu.harms)"])
