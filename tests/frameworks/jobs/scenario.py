"""Runs a job's scenarios, and writes down what each of them did, without the hooks' help."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import ticktrace


class Scenario:
    """What a script says of itself: the numbers of its steps, and the values that it ends with."""

    def __init__(self):
        self.steps = []
        self.results = []


@contextlib.contextmanager
def scenario(name):
    """Traces the block as the job `name`, and writes its own counts to NAME.RANK.json."""
    ticktrace.init(name)
    torch.manual_seed(0)
    before = _collective_counts()
    own = Scenario()
    yield own
    counts = {group: count - before.get(group, 0) for group, count in _collective_counts().items()}
    digest = hashlib.sha256()
    for result in own.results:
        local = result.to_local() if isinstance(result, DTensor) else result
        digest.update(local.detach().float().numpy().tobytes())
    summary = {
        "steps": own.steps,
        "collectives": {group: count for group, count in counts.items() if count},
        "results": own.results and digest.hexdigest(),
    }
    Path(f"{name}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(summary))


def _collective_counts():
    """By group: how many collectives, sends and receives Gloo itself has numbered."""
    if not dist.is_initialized():
        return {}
    groups = dist.distributed_c10d._world.pg_map
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}


def leave():
    """Ends the process group once every rank is done with it."""
    ticktrace.init("exit")
    dist.barrier()
    dist.destroy_process_group()
