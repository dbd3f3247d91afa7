"""Trains, and prints the median microseconds that a step spends on its resources.

The two functions that do that are timed where they run, with the caches as the step leaves them.
The difference between two whole jobs would be lost in their noise.
"""

import json
import statistics
import time

from ticktrace import _resources
from ticktrace._shared import layout
from ticktrace._stream import process
from ticktrace.integrations._torch import inputs

_SECONDS = 20
_WIDTH = 512
spent_ns = [0]


def timed(function):
    def call(*arguments):
        began_ns = time.perf_counter_ns()
        result = function(*arguments)
        spent_ns[0] += time.perf_counter_ns() - began_ns
        return result

    return call


def main():
    element_counter = inputs.element_counter
    inputs.element_counter = lambda torch: timed(element_counter(torch))
    _resources.StepResources.record = timed(_resources.StepResources.record)
    import torch  # The hooks are made now.

    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    batch = torch.ones(32, _WIDTH)
    steps = []  # each with its events, the time for its resources, and its whole time
    end = time.monotonic() + _SECONDS
    while time.monotonic() < end:
        spent_ns[0] = 0
        head = process.current().ring.header[layout.HEAD]
        began_ns = time.thread_time_ns()
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        events = process.stream.ring.header[layout.HEAD] - head
        steps.append((events, spent_ns[0] / 1000, (time.thread_time_ns() - began_ns) / 1000))
    usual_events = statistics.mode(events for events, _, _ in steps)
    medians = {
        "step": statistics.median(whole_us for _, _, whole_us in steps),
        "without": statistics.median(us for events, us, _ in steps if events == usual_events),
        "with": statistics.median(us for events, us, _ in steps if events > usual_events + 3),
    }
    print(json.dumps(medians))


main()
