"""The demo's job: data-parallel training of a two-layer network, with NumPy alone.

Each of four ranks has a loader process. Gradients are averaged through shared memory.
"""

import multiprocessing
import os
import signal
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ticktrace

RANKS = 4
SLOW_RANK = 2
MIN_SLOW_STEPS = 30
DELAY_SECONDS = 0.03

BATCH = 256
FEATURES = 64
HIDDEN = 128
CLASSES = 10
LEARNING_RATE = 0.2
WEIGHTS = FEATURES * HIDDEN + HIDDEN * CLASSES

_processes = multiprocessing.get_context("spawn")


def load(rank: int, steps: int, queue: Any) -> None:
    """A loader's process: makes a batch of points around the classes' centres for each step."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, FEATURES)) / 2
    random = np.random.default_rng(rank + 1)
    for number in range(steps):
        with ticktrace.span("make batch", category="data", size=BATCH):
            labels = random.integers(CLASSES, size=BATCH)
            inputs = centres[labels] + random.normal(size=(BATCH, FEATURES))
            ticktrace.flow_start(number, name="batch", scope="rank")
        queue.put((number, inputs, labels))


def all_reduce(gradient: NDArray[Any], rank: int, shared: Any, barrier: Any) -> NDArray[Any]:
    """Waits for all ranks, and returns the mean of their gradients."""
    gradients = np.frombuffer(shared).reshape(RANKS, WEIGHTS)
    gradients[rank] = gradient
    barrier.wait()
    mean: NDArray[Any] = gradients.mean(axis=0)
    barrier.wait()
    return mean


def train(rank: int, steps: int, shared: Any, barrier: Any) -> None:
    """A rank's process."""
    ticktrace.init(rank=rank, world_size=RANKS)
    queue = _processes.Queue(2)
    loader = _processes.Process(target=load, args=(rank, steps, queue), daemon=True)
    loader.start()
    weights = np.random.default_rng(0).normal(size=WEIGHTS) / 10
    first = weights[: FEATURES * HIDDEN].reshape(FEATURES, HIDDEN)
    second = weights[FEATURES * HIDDEN :].reshape(HIDDEN, CLASSES)

    losses = []
    healthy_steps = min(steps // 4, steps - MIN_SLOW_STEPS)
    for number, inputs, labels in ticktrace.steps(queue.get(timeout=60) for _ in range(steps)):
        with ticktrace.span("forward", category="model"):
            ticktrace.flow_end(number, name="batch", scope="rank")
            hidden = np.maximum(inputs @ first, 0)
            probabilities = np.exp(hidden @ second)
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            losses.append(-np.log(probabilities[np.arange(BATCH), labels]).mean())
        with ticktrace.span("backward", category="model"):
            error = (probabilities - np.eye(CLASSES)[labels]) / BATCH
            hidden_error = np.where(hidden > 0, error @ second.T, 0)
            by_layer = [inputs.T @ hidden_error, hidden.T @ error]
            gradient = np.concatenate([layer.ravel() for layer in by_layer])
            if rank == SLOW_RANK and number >= healthy_steps:  # as if its device were throttled
                time.sleep(DELAY_SECONDS)
        with ticktrace.collective("all_reduce", bytes=gradient.nbytes):
            gradient = all_reduce(gradient, rank, shared, barrier)
        with ticktrace.span("optimizer", category="model"):
            weights -= LEARNING_RATE * gradient
        ticktrace.counter("loss", losses[-1])
    loader.join()
    if rank == 0:
        print(
            f"Trained {steps} steps in {RANKS} processes: loss {losses[0]:.3f} -> {losses[-1]:.3f}"
        )


def main(steps: int) -> int:
    """Runs all ranks, and returns the exit code."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"
    shared = _processes.RawArray("d", RANKS * WEIGHTS)
    barrier = _processes.Barrier(RANKS, timeout=60)
    ranks = [
        _processes.Process(target=train, args=(rank, steps, shared, barrier))
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ in ("__main__", "__mp_main__"):  # Ctrl-C ends all nine processes, with no tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 40))
