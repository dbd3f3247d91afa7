"""The API in one small loop: `ticktrace run -- python examples/train.py`."""

import queue
import random
import threading
import time

import ticktrace

STEPS = 20
batches = queue.Queue(maxsize=2)


def load():
    for number in range(STEPS):
        with ticktrace.span("read", category="data"):
            time.sleep(0.005)
            ticktrace.flow_start(number, name="batch", scope="process")
        batches.put((number, [random.random() for _ in range(1000)]))


@ticktrace.span("backward", category="model")
def gradient(weight, batch):
    return 2 * sum(weight - x for x in batch) / len(batch)


threading.Thread(target=load, name="loader").start()
weight = 0.0
for number, batch in ticktrace.steps(batches.get() for _ in range(STEPS)):
    with ticktrace.span("forward", category="model", size=len(batch)):
        ticktrace.flow_end(number, name="batch", scope="process")
        loss = sum((weight - x) ** 2 for x in batch) / len(batch)
    weight -= 0.1 * gradient(weight, batch)
    ticktrace.counter("loss", loss)
ticktrace.mark("done", weight=weight)
