"""One rank, as `traceml run` starts it, with the two calls that TraceML needs in a plain loop."""

import gc
import os

import traceml_ai

from benchmarks.diagnosis.training.loop import train
from benchmarks.diagnosis.training.orders import Orders

if __name__ == "__main__":
    gc.freeze()
    traceml_ai.init(mode="auto")
    train(int(os.environ["RANK"]), Orders.read(), traceml_ai.trace_step)
