"""Answers each request, which names a kind of all-reduce, with the CPU time of one in us."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional


def main():
    """Runs rounds on one rank of gloo until the requests end."""
    calls_per_round = int(sys.argv[1])
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.zeros(8)
    kinds = {
        "synchronous": lambda: dist.all_reduce(tensor),
        "asynchronous": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "functional": lambda: functional.all_reduce(tensor, "sum", dist.group.WORLD).wait(),
    }
    folder = Path(os.environ["TURNS"])
    with (folder / "requests").open() as requests, (folder / "answers").open("w") as answers:
        for request in requests:
            all_reduce = kinds[request.strip()]
            start_ns = time.process_time_ns()
            for _ in range(calls_per_round):
                all_reduce()
            spent_ns = time.process_time_ns() - start_ns
            print(spent_ns / calls_per_round / 1000, file=answers, flush=True)


main()
