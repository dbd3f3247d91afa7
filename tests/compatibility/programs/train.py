"""One rank of two, which makes every kind of event as the release's docs say. See training.py."""

import os

import ticktrace

rank = int(os.environ["RANK"])
for number in ticktrace.steps(range(5)):
    with ticktrace.span("forward", category="model", layer="größe", size=number):
        ticktrace.mark("batch", category="input", ids=[rank, number])
    with ticktrace.collective("all_reduce", group="pair", ranks=[1, 0]):
        if rank == 0:
            ticktrace.flow_start(key=number, name="gradient", scope="job")
        else:
            ticktrace.flow_end(key=number, name="gradient", scope="job")
    ticktrace.counter("loss", value=number + 0.5, category="model")
    ticktrace.probe("weights", value=number + 1.0)
handle = ticktrace.range_start("upload", category="io", path="model.pt")
ticktrace.range_end(handle=handle)
