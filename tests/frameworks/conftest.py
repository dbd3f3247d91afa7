import json
import os
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

from devtools.broker import TOOLS
from tests.conftest import require
from tests.support.deployment import TICKTRACE

EXAMPLES = Path(__file__).parents[2] / "examples"
JOBS = Path(__file__).parent / "jobs"
PHASES = {"data", "forward", "backward", "optimizer"}
TORCH = """
import contextlib, copy, io, os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
import ticktrace

def make(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, **options)

def batches(count, **options):
    return DataLoader(torch.randn(4 * count, 8), 4, **options)

def train(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


class Framework:
    """Runs scripts on a Python that has the framework, and does not have ticktrace."""

    def __init__(self, deployment, name, prelude=""):
        given = os.environ.get(f"TICKTRACE_TEST_{name.upper()}")
        self.python = given or TOOLS / name / "bin" / "python"
        require(Path(self.python).exists(), f"{name} (devtools/install {name})")
        self.deployment, self._prelude = deployment, prelude
        deployment.environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        deployment.environment |= {"HF_HUB_OFFLINE": "1", "TICKTRACE_HOOKS_OFF": ""}

    def command(self, source, ranks=0):
        path = source
        if isinstance(source, str):
            path = self.deployment.folder / "train.py"
            path.write_text(self._prelude + textwrap.dedent(source))
        launcher = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        launcher += ["--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={ranks}"]
        return [self.python, *(launcher if ranks else ()), path]

    def trace(self, source, ranks=0, warnings=0, code=0, **variables):
        command = [*TICKTRACE, "run", "--job=train", "--", *self.command(source, ranks)]
        done = self.deployment.run(command, code, **variables)
        assert done.stderr.count("ticktrace: ") == warnings, done.stderr
        return done

    def spans(self, job="train", where="true"):
        sql = f"SELECT * FROM events WHERE kind = 'span' AND job = '{job}' AND {where}"
        rows = self.deployment.query(f"{sql} ORDER BY start_ns, duration_ns DESC")
        ends = [row["start_ns"] + row["duration_ns"] for row in rows]
        return [r | json.loads(r["args"]) | {"end_ns": e} for r, e in zip(rows, ends, strict=True)]

    def steps(self, job="train", rank=0):
        """By step, the initials of its phases, each of which lies inside it. None is outside."""
        spans = self.spans(job, f"rank = {rank} AND category IN ('step', 'data', 'model')")
        steps = {span["step"]: span for span in spans if span["name"] == "step"}
        assert len(steps) == sum(span["name"] == "step" for span in spans)
        found = defaultdict(str)
        for span in (span for span in spans if span["name"] not in ("step", "fetch")):
            assert span["step"] is None or inside(span, steps[span["step"]]), span
            found[span["step"]] += (
                span["name"][0].upper() if " " in span["name"] else span["name"][0]
            )
        return dict(found)


def inside(inner, outer):
    return outer["start_ns"] <= inner["start_ns"] and inner["end_ns"] <= outer["end_ns"]


@pytest.fixture
def isolated(unshare):
    """What to put before a command so that it reaches only itself, and leaves no process behind."""
    namespaces = ["--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return [*unshare, *namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def pytorch(local):
    return Framework(local, "pytorch", TORCH)


@pytest.fixture
def mindspore(local):
    return Framework(local, "mindspore")
